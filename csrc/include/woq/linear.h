// y[M, N] = x[M, K] * W[N, K]^T + bias, for a quantized W.
// Every function is thread-safe. Bad input throws std::invalid_argument before anything is written.
#ifndef WOQ_LINEAR_H_
#define WOQ_LINEAR_H_

#include <woq/types.h>
#include <woq/weight.h>

#include <cstdint>
#include <string>

namespace woq {

// Set fields by name: later releases add to the end.
struct Options {
  ConstMatrix bias;  // optional, [1, N], of any floating-point type
  Precision precision = Precision::kAuto;
  bool batch_invariant = false;  // a row's bits do not depend on M
  int threads = 0;               // the most to use; 0 takes OpenMP's thread count
};

enum class Activation : int32_t {
  kNone = 0,
  kRelu = 1,
  kGelu = 2,
  kGeluTanh = 3,  // GELU's approximation by tanh
  kSilu = 4,
  kSigmoid = 5,
  kTanh = 6,
};

// y = activation(x * W^T + bias) + residual, in fp32, and rounded once.
// Set fields by name: later releases add to the end.
struct Epilogue {
  Activation activation = Activation::kNone;
  ConstMatrix residual;  // optional, [M, N], fp32, bf16 or fp16; it may be the same view as y
};

// x and y are fp32, bf16 or fp16, each on its own. y must not overlap an input.
WOQ_API void woq_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& y,
                        const Options& options = {});

// Reads the weight in place, a tile at a time.
WOQ_API void woq_linear(const ConstMatrix& x, const QuantizedWeight& weight, const Matrix& y,
                        const Options& options = {});

// x is itself MXFP4 [M, K]. It is never rounded.
WOQ_API void woq_linear(const QuantizedWeight& x, const PackedWeight& weight, const Matrix& y,
                        const Options& options = {});
WOQ_API void woq_linear(const QuantizedWeight& x, const QuantizedWeight& weight, const Matrix& y,
                        const Options& options = {});

// Each of the above, with an epilogue that is applied to each tile of y before it is stored.
WOQ_API void woq_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& y,
                        const Options& options, const Epilogue& epilogue);
WOQ_API void woq_linear(const ConstMatrix& x, const QuantizedWeight& weight, const Matrix& y,
                        const Options& options, const Epilogue& epilogue);
WOQ_API void woq_linear(const QuantizedWeight& x, const PackedWeight& weight, const Matrix& y,
                        const Options& options, const Epilogue& epilogue);
WOQ_API void woq_linear(const QuantizedWeight& x, const QuantizedWeight& weight, const Matrix& y,
                        const Options& options, const Epilogue& epilogue);

// The plan for a call with m rows, and the reason for each choice, as text for people.
WOQ_API std::string explain(const PackedWeight& weight, int64_t m, DType x_dtype, DType y_dtype,
                            const Options& options = {});
WOQ_API std::string explain(const QuantizedWeight& weight, int64_t m, DType x_dtype, DType y_dtype,
                            const Options& options = {});

// The CPU, its caches, and the instruction sets in use or why they are not, as text for people.
WOQ_API std::string describe_machine();

}  // namespace woq

#endif  // WOQ_LINEAR_H_
