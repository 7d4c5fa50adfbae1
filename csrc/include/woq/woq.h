// The C interface: C99, for C and for the languages that call it. docs/cpp.md is its manual.
//
// Start from a struct of zeros, set `struct_size` to its sizeof, and then the fields that you need:
// 0 is each field's default. Later releases add fields to the end, and go by `struct_size` to tell
// which a program has. Every function is thread-safe, and none lets an exception out.
#ifndef WOQ_WOQ_H_
#define WOQ_WOQ_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
// NOLINTBEGIN(modernize-use-using)

// These have the numbers of the enumerations in <woq/types.h>, which never change.
enum woq_dtype {
  WOQ_FLOAT32 = 0,
  WOQ_BFLOAT16 = 1,
  WOQ_FLOAT16 = 2,
  WOQ_FLOAT64 = 3,
  WOQ_INT8 = 4,
  WOQ_UINT8 = 5,
  WOQ_INT16 = 6,
  WOQ_INT32 = 7,
  WOQ_INT64 = 8
};

enum woq_format {
  WOQ_FORMAT_INT8 = 0,
  WOQ_FORMAT_INT4 = 1,
  WOQ_FORMAT_MXFP4 = 2,
  WOQ_FORMAT_NF4 = 3,
  WOQ_FORMAT_Q4_0 = 4,
  WOQ_FORMAT_Q4_1 = 5,
  WOQ_FORMAT_Q5_0 = 6,
  WOQ_FORMAT_Q5_1 = 7,
  WOQ_FORMAT_Q8_0 = 8,
  WOQ_FORMAT_Q2_K = 9,
  WOQ_FORMAT_Q3_K = 10,
  WOQ_FORMAT_Q4_K = 11,
  WOQ_FORMAT_Q5_K = 12,
  WOQ_FORMAT_Q6_K = 13,
  WOQ_FORMAT_IQ4_NL = 14,
  WOQ_FORMAT_IQ4_XS = 15,
  WOQ_FORMAT_FP8 = 16,
  WOQ_FORMAT_NVFP4 = 17,
  WOQ_FORMAT_INT2 = 18,
  WOQ_FORMAT_INT3 = 19
};

enum woq_precision {
  WOQ_PRECISION_AUTO = 0,
  WOQ_PRECISION_EXACT = 1,
  WOQ_PRECISION_INT16 = 2,
  WOQ_PRECISION_INT8 = 3,
  WOQ_PRECISION_BF16 = 4
};

enum woq_activation {
  WOQ_ACTIVATION_NONE = 0,
  WOQ_ACTIVATION_RELU = 1,
  WOQ_ACTIVATION_GELU = 2,
  WOQ_ACTIVATION_GELU_TANH = 3,
  WOQ_ACTIVATION_SILU = 4,
  WOQ_ACTIVATION_SIGMOID = 5,
  WOQ_ACTIVATION_TANH = 6
};

typedef enum woq_status {
  WOQ_OK = 0,
  WOQ_INVALID_ARGUMENT = 1,
  WOQ_OUT_OF_MEMORY = 2,
  WOQ_INTERNAL_ERROR = 3
} woq_status;

// A call that fails says why here, with a NUL at the end. Pass NULL to do without.
typedef struct woq_error {
  char text[512];
} woq_error;

// A view of memory that the caller owns. All zeros is an absent operand. This struct never grows.
typedef struct woq_matrix {
  const void* data;  // of an output, it must be writable
  int32_t dtype;     // a woq_dtype
  int64_t rows;
  int64_t cols;
  int64_t row_stride;  // in elements; 0 stands for cols * col_stride
  int64_t col_stride;  // in elements; 0 stands for 1
} woq_matrix;

// The fields of woq::QuantizedWeight in <woq/weight.h>.
typedef struct woq_weight {
  size_t struct_size;
  int32_t format;  // a woq_format
  woq_matrix codes;
  woq_matrix scales;
  woq_matrix zeros;
  woq_matrix offsets;
  woq_matrix g_idx;
  int64_t group_size;   // 0 is one group a row, or the format's own
  int64_t in_features;  // K; 0 takes it from codes
} woq_weight;

typedef struct woq_quantize_options {
  size_t struct_size;
  int64_t group_size;  // 0 is the format's default; K or more, as a multiple of 16, is a whole row
  int32_t asymmetric;  // not 0 gives int2 to int8 integer zero points
  int32_t threads;     // here and below, the most to use; 0 takes OpenMP's thread count
} woq_quantize_options;

typedef struct woq_multiply_options {
  size_t struct_size;
  woq_matrix bias;          // [1, N]
  int32_t precision;        // a woq_precision
  int32_t batch_invariant;  // not 0: a row's bits do not depend on M
  int32_t threads;
  int32_t activation;   // a woq_activation
  woq_matrix residual;  // [M, N]; it may be y itself
} woq_multiply_options;

// A weight in the layout that the kernels read fastest. Threads may share it.
typedef struct woq_packed woq_packed;

// Each of these three sets *out to a weight for woq_packed_free(), or to NULL if it fails.
// Copies a weight that is already quantized.
woq_status woq_pack(const woq_weight* weight, int32_t threads, woq_packed** out, woq_error* error);
// Rounds floats [N, K] to a woq_format, and packs them. `options` may be NULL.
woq_status woq_quantize(const woq_matrix* weight, int32_t format,
                        const woq_quantize_options* options, woq_packed** out, woq_error* error);
// Borrows what woq_packed_bytes() gave, such as a mapped file. The bytes must outlive *out.
woq_status woq_packed_view(const void* data, size_t size, woq_packed** out, woq_error* error);

// Does nothing for NULL.
void woq_packed_free(woq_packed* weight);

// The bytes to store, which last as long as `weight`.
woq_status woq_packed_bytes(const woq_packed* weight, const void** data, size_t* size,
                            woq_error* error);
woq_status woq_packed_shape(const woq_packed* weight, int64_t* n, int64_t* k, woq_error* error);

// y[M, N] = activation(x[M, K] * W[N, K]^T + bias) + residual. `options` may be NULL.
woq_status woq_multiply(const woq_matrix* x, const woq_packed* weight, const woq_matrix* y,
                        const woq_multiply_options* options, woq_error* error);

// Writes W to `out` [N, K]. If integer `rows` [1, R] is not NULL, writes those R rows.
woq_status woq_dequantize(const woq_packed* weight, const woq_matrix* out, const woq_matrix* rows,
                          int32_t threads, woq_error* error);

// NOLINTEND(modernize-use-using)
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif  // WOQ_WOQ_H_
