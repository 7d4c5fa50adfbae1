// Turns the boxed arguments of an operator into the library's views, and tensors into results.
#ifndef WOQ_TORCH_ARGUMENTS_H_
#define WOQ_TORCH_ARGUMENTS_H_

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>
#include <woq/linear.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace woq::ops {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalDType = std::optional<int32_t>;  // the stable ABI's number for a dtype
using Shape = std::vector<int64_t>;

// This thread's latest message, by which python/woqgemm/core/refusals.py knows a refusal.
std::string& last_refusal();

template <auto kKernel>
void noting_refusals(StableIValue* values, uint64_t arguments, uint64_t results) {
  try {
    kKernel(values, arguments, results);
  } catch (const std::invalid_argument& error) {
    last_refusal() = error.what();
    throw;
  }
}

// Takes an operator's arguments off the stack, in the schema's order. The kernel owns them, so it
// takes them all before it checks any: a refused call then leaks none.
class Stack {
 public:
  explicit Stack(StableIValue* values) : next_(values) {}

  template <typename T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

 private:
  StableIValue* next_;
};

template <>
std::string Stack::take<std::string>();

// `str format, int group_size, int in_features`
struct LayoutArguments {
  explicit LayoutArguments(Stack& stack);

  std::string format;
  int64_t group_size;
  int64_t in_features;
};

// The tensors of a weight that is read in place, the bias if `bias` is given, and the layout.
class PlainArguments {
 public:
  explicit PlainArguments(Stack& stack, OptionalTensor* bias = nullptr);
  QuantizedWeight view() const;

 private:
  Tensor codes_;
  Tensor scales_;
  OptionalTensor zeros_;
  OptionalTensor offsets_;
  OptionalTensor g_idx_;
  LayoutArguments layout_;
};

// The packed bytes, the bias if `bias` is given, the layout and `int out_features`.
class PackedArguments {
 public:
  explicit PackedArguments(Stack& stack, OptionalTensor* bias = nullptr);
  PackedWeight view() const;  // refuses a layout that is not the tag's

 private:
  Tensor packed_;
  LayoutArguments layout_;
  int64_t out_features_;
};

// `str precision, ScalarType? out_dtype, bool batch_invariant`
struct OptionArguments {
  explicit OptionArguments(Stack& stack);
  Options parse(const OptionalTensor& bias) const;

  std::string precision;
  OptionalDType out_dtype;
  bool batch_invariant;
};

Options parse_options(const OptionalTensor& bias, const std::string& precision);
DType parse_dtype(const char* name, int32_t dtype);

// The number of threads that torch.set_num_threads allows.
int thread_count();

// Views of a CPU tensor. `name` is the argument's, for errors.
ConstMatrix view_matrix(const char* name, const Tensor& tensor);
PackedWeight view_packed(const Tensor& packed);

// A scalar, [N] or [N, groups].
ConstMatrix view_group_values(const char* name, const OptionalTensor& tensor);

// Views [..., K] as [M, K]. Where no one stride steps through the rows, `tensor` becomes a copy.
ConstMatrix view_rows(const char* name, Tensor& tensor);

// Views any shape as [1, elements]. `tensor` may become a copy.
ConstMatrix view_flat(const char* name, Tensor& tensor);

// A new dense tensor, and in `view` its elements as a matrix whose rows are the last dimension.
Tensor allocate(const Shape& shape, DType dtype, Matrix& view);

}  // namespace woq::ops

#endif  // WOQ_TORCH_ARGUMENTS_H_
