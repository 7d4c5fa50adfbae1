// Quantized weights: the strided view, and the packed form that the kernels read fastest.
// Every function throws std::invalid_argument on bad input, before it writes anything.
#ifndef WOQ_WEIGHT_H_
#define WOQ_WEIGHT_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace woq {

// W[n, k] = (value(codes[n, k]) - zeros[n, g]) * scales[n, g] + offsets[n, g],
// where g is k / group_size, or g_idx[k].
struct QuantizedWeight {
  Format format = Format::kInt8;
  // int8 [N, K] for int8, and otherwise uint8. A row is a little-endian stream of bits, so even k
  // of a 4-bit format is in the low nibble. For GGUF's types and NVFP4 a row is whole GGUF blocks,
  // which hold the groups' parameters: only NVFP4 takes `scales`, for the tensor or for each row.
  ConstMatrix codes;
  // Each is [1, 1], [N, 1] or [N, ceil(K / group_size)]. MXFP4 scales are E8M0 bytes (uint8).
  ConstMatrix scales;
  ConstMatrix zeros;         // optional, for int8 (default 0) and int2 to int4 (2^bits / 2)
  ConstMatrix offsets;       // optional
  ConstMatrix g_idx;         // optional, integer [1, K]; no group may have over group_size members
  int64_t group_size = 0;    // a multiple of 16; 0 is one group a row, or the format's own
  int64_t in_features = -1;  // K; -1 takes it from codes, as the most that they can hold
};

// Checks `weight`, and returns it with group_size and in_features made explicit.
WOQ_API QuantizedWeight validate(const QuantizedWeight& weight);

// A weight in the packed layout, which is the same on every CPU. Copies share the bytes.
class WOQ_API PackedWeight {
 public:
  // Borrows bytes that pack() or pack_into() made. A damaged or foreign buffer is refused.
  static PackedWeight view(const void* data, size_t size);

  const void* data() const { return data_.get(); }
  size_t size() const { return size_; }

  // The format, sizes, shapes and types of what unpack() gives, with null data pointers.
  QuantizedWeight describe() const;

 private:
  friend PackedWeight pack(const QuantizedWeight& weight, int threads);
  PackedWeight(std::shared_ptr<const void> data, size_t size);

  std::shared_ptr<const void> data_;
  size_t size_;
};

// Here and below, threads = 0 takes OpenMP's thread count.
WOQ_API PackedWeight pack(const QuantizedWeight& weight, int threads = 0);

// Packs into the caller's memory, of packed_size() bytes. It is read fastest when 64-byte aligned.
WOQ_API size_t packed_size(const QuantizedWeight& weight);
WOQ_API void pack_into(const QuantizedWeight& weight, void* data, size_t size, int threads = 0);

// Where unpack() writes: each view has the shape and type that PackedWeight::describe() gives.
struct WeightBuffers {
  Matrix codes;
  Matrix scales;
  Matrix zeros;
  Matrix offsets;
  Matrix g_idx;
};

WOQ_API void unpack(const PackedWeight& weight, const WeightBuffers& out, int threads = 0);

// Writes W to `out` [N, K] (fp32, bf16 or fp16). With integer `rows` [1, R], writes those R rows.
WOQ_API void dequantize(const QuantizedWeight& weight, const Matrix& out,
                        const ConstMatrix& rows = {}, int threads = 0);
WOQ_API void dequantize(const PackedWeight& weight, const Matrix& out, const ConstMatrix& rows = {},
                        int threads = 0);

}  // namespace woq

#endif  // WOQ_WEIGHT_H_
