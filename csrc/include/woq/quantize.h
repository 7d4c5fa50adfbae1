// Quantization of floating-point weights, to nearest. The result is the same on every CPU.
#ifndef WOQ_QUANTIZE_H_
#define WOQ_QUANTIZE_H_

#include <woq/types.h>
#include <woq/weight.h>

#include <cstdint>

namespace woq {

// The group size that Python's quantize() takes for the format, such as 128 for int4.
inline constexpr int64_t kDefaultGroupSize = -1;

// Set fields by name: later releases add to the end.
struct QuantizeOptions {
  // Or a multiple of 16. 0 is one group a row, unless the format fixes the size.
  int64_t group_size = kDefaultGroupSize;
  bool symmetric = true;  // false gives int2 to int8 integer zero points
  int threads = 0;        // the most to use; 0 takes OpenMP's thread count
};

// The shapes and types of the buffers that quantize() fills, with null data pointers.
// Scales are fp32 for one a row, E8M0 bytes for MXFP4, absent for GGUF's types, and otherwise bf16.
WOQ_API QuantizedWeight describe_quantized(const ConstMatrix& weight, Format format,
                                           const QuantizeOptions& options = {});

// Quantizes `weight` [N, K] into `out`, and returns the view of the result. Bad input throws
// std::invalid_argument; after a NaN or an infinity, `out` may have been written in part.
WOQ_API QuantizedWeight quantize(const ConstMatrix& weight, Format format, const WeightBuffers& out,
                                 const QuantizeOptions& options = {});

}  // namespace woq

#endif  // WOQ_QUANTIZE_H_
