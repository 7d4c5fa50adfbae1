// The kernels of a decoder layer's fused products, whose schemas are in
// python/woqgemm/integrations/decoder_ops.py.
#include <torch/csrc/stable/ops.h>

#include "arguments.h"
#include "decoder/blocks.h"
#include "weight/check.h"

namespace woq::ops {
namespace {

using torch::stable::detail::from;

// [..., size] as a dense matrix. `tensor` may become a copy.
ConstMatrix view_dense(const char* name, Tensor& tensor) {
  if (tensor.dim() == 0 || tensor.sizes().back() == 0) refuse(name, " has no columns");
  const ConstMatrix flat = view_flat(name, tensor);
  check_activation_type(name, flat.dtype);
  const int64_t cols = tensor.sizes().back();
  return {flat.data, flat.dtype, flat.cols / cols, cols};
}

void require_like(const char* name, const ConstMatrix& view, DType dtype, int64_t rows,
                  int64_t cols) {
  if (view.dtype != dtype || view.rows != rows || view.cols != cols) {
    refuse(name, " is ", name_of(view.dtype), " ", shape_of(view), "; it must be ", name_of(dtype),
           " [", rows, ", ", cols, "]");
  }
}

// `Tensor? weight, float epsilon`
struct NormArguments {
  explicit NormArguments(Stack& stack, bool optional = false)
      : weight(optional ? stack.take<OptionalTensor>() : stack.take<Tensor>()),
        epsilon(stack.take<double>()) {}

  decoder::Norm view(DType dtype, int64_t size) {
    if (!weight) return {};
    const ConstMatrix values = view_dense("a norm's weight", *weight);
    require_like("a norm's weight", values, dtype, 1, size);
    return {values, static_cast<float>(epsilon)};
  }

  OptionalTensor weight;
  double epsilon;
};

// `Tensor packed, Tensor? bias`
struct LinearArguments {
  explicit LinearArguments(Stack& stack)
      : packed(stack.take<Tensor>()), bias(stack.take<OptionalTensor>()) {}

  decoder::Linear view() {
    return {WeightView(view_packed(packed)), bias ? view_flat("bias", *bias) : ConstMatrix{}};
  }

  Tensor packed;
  OptionalTensor bias;
};

// `str precision, bool batch_invariant`
struct ArithmeticArguments {
  explicit ArithmeticArguments(Stack& stack)
      : precision(stack.take<std::string>()), batch_invariant(stack.take<bool>()) {}

  Options parse() const {
    Options options = parse_options(std::nullopt, precision);
    options.batch_invariant = batch_invariant;
    return options;
  }

  std::string precision;
  bool batch_invariant;
};

void rms_norm_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  NormArguments norm(stack);

  const ConstMatrix x_view = view_dense("x", x);
  Matrix y_view;
  const Tensor y = allocate(x.sizes().vec(), x_view.dtype, y_view);
  decoder::rms_norm(x_view, norm.view(x_view.dtype, x_view.cols), y_view, thread_count());
  values[0] = from(y);
}

// [batch, heads, positions, size], laid out as the rows of a product are.
Tensor allocate_heads(const Tensor& x, DType dtype, int64_t n, int64_t size, Matrix& view) {
  if (n % size != 0) refuse("a weight has N=", n, ", which is no multiple of the head's ", size);
  const Tensor rows = allocate({x.size(0), x.size(1), n}, dtype, view);
  const int64_t sizes[] = {x.size(0), n / size, x.size(1), size};
  const int64_t strides[] = {x.size(1) * n, size, n, 1};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(rows.get(), 4, sizes, strides, 0, &handle));
  return Tensor(handle);
}

void project_heads_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  NormArguments norm(stack);
  LinearArguments q(stack), k(stack), v(stack);
  NormArguments q_norm(stack, /*optional=*/true), k_norm(stack, /*optional=*/true);
  auto cos = stack.take<Tensor>();
  auto sin = stack.take<Tensor>();
  const ArithmeticArguments arithmetic(stack);

  if (x.dim() != 3) refuse("x has ", x.dim(), " dimensions; it must be [batch, positions, K]");
  const ConstMatrix x_view = view_dense("x", x);
  const DType dtype = x_view.dtype;
  const decoder::Angles angles{view_dense("cos", cos), view_dense("sin", sin)};
  const int64_t size = angles.cos.cols;
  if (size % 2 != 0) refuse("cos has ", size, " columns; a head's size must be even");
  const int64_t positions = angles.cos.rows == x.size(1) ? x.size(1) : x_view.rows;
  require_like("cos", angles.cos, dtype, positions, size);
  require_like("sin", angles.sin, dtype, positions, size);

  const std::array<decoder::Linear, 3> linears = {q.view(), k.view(), v.view()};
  std::array<Matrix, 3> y;
  std::array<OptionalTensor, 3> results;
  for (int i = 0; i < 3; ++i)
    results[i] = allocate_heads(x, dtype, linears[i].weight.n(), size, y[i]);
  decoder::project_heads(x_view, norm.view(dtype, x_view.cols), linears,
                         {q_norm.view(dtype, size), k_norm.view(dtype, size)}, angles, y,
                         arithmetic.parse());
  for (int i = 0; i < 3; ++i) values[i] = from(*results[i]);  // NOLINT(*-optional-access)
}

void add_linear_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto residual = stack.take<Tensor>();
  auto x = stack.take<Tensor>();
  LinearArguments linear(stack);
  const ArithmeticArguments arithmetic(stack);

  const ConstMatrix residual_view = view_dense("residual", residual);
  const decoder::Linear layer = linear.view();
  const ConstMatrix flat = view_flat("x", x);
  require_like("x, flattened,", flat, residual_view.dtype, 1,
               residual_view.rows * layer.weight.k());
  Matrix y_view;
  const Tensor y = allocate(residual.sizes().vec(), flat.dtype, y_view);
  decoder::add_linear({flat.data, flat.dtype, residual_view.rows, layer.weight.k()}, layer,
                      residual_view, y_view, arithmetic.parse());
  values[0] = from(y);
}

void add_gated_mlp_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  NormArguments norm(stack);
  LinearArguments gate(stack), up(stack), down(stack);
  const ArithmeticArguments arithmetic(stack);

  const ConstMatrix x_view = view_dense("x", x);
  Matrix y_view;
  const Tensor y = allocate(x.sizes().vec(), x_view.dtype, y_view);
  decoder::add_gated_mlp(x_view, norm.view(x_view.dtype, x_view.cols),
                         {gate.view(), up.view(), down.view()}, y_view, arithmetic.parse());
  values[0] = from(y);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_rms_norm", rms_norm_kernel);
  m.impl("_project_heads", project_heads_kernel);
  m.impl("_add_linear", add_linear_kernel);
  m.impl("_add_gated_mlp", add_gated_mlp_kernel);
}

}  // namespace woq::ops
