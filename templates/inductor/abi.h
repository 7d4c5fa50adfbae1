// The C interface through which generated kernels use the prebuilt runtime. Kernels stay in
// Inductor's cache while the library changes, so any change here raises WOQ_ABI_VERSION.
// Types, formats and precisions have the numbers of <woq/types.h>.
#ifndef WOQ_INDUCTOR_ABI_H_
#define WOQ_INDUCTOR_ABI_H_

#include <cstdint>

#define WOQ_ABI_VERSION 1
#define WOQ_ABI_ERROR_BYTES 512

extern "C" {

// Strides count elements. A matrix of all zeros stands for an absent operand.
struct WoqMatrix {
  const void* data;
  int32_t dtype;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
};

// Either `packed`, [1, bytes], or the operands of woq::QuantizedWeight.
struct WoqWeight {
  WoqMatrix packed;
  WoqMatrix codes;
  WoqMatrix scales;
  WoqMatrix zeros;
  WoqMatrix offsets;
  WoqMatrix g_idx;
};

// What the kernel was generated for. The runtime refuses weights that do not agree with it.
struct WoqLayout {
  int32_t format;
  int64_t group_size;
  int64_t k;
  // Not 0 if int4 codes that are read in place have ATen's order: see csrc/runtime/aten_int4.h.
  int32_t aten_order;
};

// Finished results in fp32, with the bias added: one tile for each weight of the layer.
struct WoqTile {
  const float* values[2];
  int64_t ld;
  int64_t row;
  int64_t col;
  int64_t rows;
  int64_t cols;
};

// One weight, or a pair of one shape whose tiles are wanted together.
struct WoqLayer {
  int64_t n;
  int32_t weight_count;
  WoqWeight weights[2];
  WoqMatrix biases[2];
  // Results go to `store`, on any thread; without one, to `y`, which is dense [M, n].
  void* y;
  void (*store)(void* context, const WoqTile* tile);
  void* context;
};

// The candidate plan that was timed fastest. It serves only calls with this M and thread count.
struct WoqPlan {
  int64_t m;
  int32_t threads;
  int32_t candidate;  // 0 is the planner's own choice
};

// Layers that share x.
struct WoqJob {
  WoqMatrix x;
  WoqLayout layout;
  int32_t out_dtype;
  int32_t precision;
  int32_t batch_invariant;
  int32_t layer_count;
  const WoqLayer* layers;
  int32_t stage_count;
  const void* const* stages;  // generated woq::kernel::MultiplyStages, or nulls
  WoqPlan plan;
};

// A function that takes `error` returns a negative number after writing a message there.
struct WoqRuntime {
  int32_t (*run)(const WoqJob* job, char* error);
  // Writes the rows of W that the integers of `rows` [1, R] name, or all n, to `out`.
  int32_t (*dequantize)(const WoqLayout* layout, int64_t n, const WoqWeight* weight,
                        const WoqMatrix* rows, const WoqMatrix* out, char* error);

  // Micro-kernels are compiled apart from the layers that share them, and are found by name.
  void (*publish_stages)(const char* name, const void* stages);
  const void* (*find_stages)(const char* name);
};

// Null if the library does not speak this version.
__attribute__((visibility("default"))) const WoqRuntime* woq_runtime(int32_t version);

}  // extern "C"

#endif  // WOQ_INDUCTOR_ABI_H_
