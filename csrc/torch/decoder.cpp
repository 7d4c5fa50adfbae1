// The kernels of a decoder layer's fused products, whose schemas are in
// python/woqgemm/integrations/decoder_ops.py.
#include <torch/csrc/stable/ops.h>

#include "arguments.h"
#include "attention.h"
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
  explicit NormArguments(Stack& stack)
      : weight(stack.take<OptionalTensor>()), epsilon(stack.take<double>()) {}

  decoder::Norm required(DType dtype, int64_t size) {
    if (!weight) refuse("a norm's weight is missing");
    return view(dtype, size);
  }

  decoder::Norm view(DType dtype, int64_t size) {
    if (!weight) return {};
    const ConstMatrix values = view_dense("a norm's weight", *weight);
    require_like("a norm's weight", values, dtype, 1, size);
    return {values, static_cast<float>(epsilon)};
  }

  OptionalTensor weight;
  double epsilon;
};

// `Tensor? packed, Tensor? bias`
struct LinearArguments {
  explicit LinearArguments(Stack& stack)
      : packed(stack.take<OptionalTensor>()), bias(stack.take<OptionalTensor>()) {}

  decoder::Linear view() {
    if (!packed) refuse("a packed weight is missing");
    return {WeightView(view_packed(*packed)), bias ? view_flat("bias", *bias) : ConstMatrix{}};
  }

  OptionalTensor packed;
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

Tensor rms_norm(Tensor& x, NormArguments& norm) {
  const ConstMatrix x_view = view_dense("x", x);
  Matrix y_view;
  Tensor y = allocate(x.sizes().vec(), x_view.dtype, y_view);
  decoder::rms_norm(x_view, norm.required(x_view.dtype, x_view.cols), y_view, thread_count());
  return y;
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

// A norm, q, k and v, the norms of q's and k's heads, and the arithmetic.
struct HeadArguments {
  explicit HeadArguments(Stack& stack)
      : norm(stack),
        q(stack),
        k(stack),
        v(stack),
        q_norm(stack),
        k_norm(stack),
        arithmetic(stack) {}

  std::array<Tensor, 3> project(Tensor& x, Tensor& cos, Tensor& sin) {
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
    const auto result = [&](int i) {
      return allocate_heads(x, dtype, linears[i].weight.n(), size, y[i]);
    };
    std::array<Tensor, 3> results = {result(0), result(1), result(2)};
    decoder::project_heads(x_view, norm.required(dtype, x_view.cols), linears,
                           {q_norm.view(dtype, size), k_norm.view(dtype, size)}, angles, y,
                           arithmetic.parse());
    return results;
  }

  NormArguments norm;
  LinearArguments q, k, v;
  NormArguments q_norm, k_norm;
  ArithmeticArguments arithmetic;
};

// One linear layer, and the arithmetic.
struct OutputArguments {
  explicit OutputArguments(Stack& stack) : linear(stack), arithmetic(stack) {}

  Tensor add(Tensor& residual, Tensor& x) {
    const ConstMatrix residual_view = view_dense("residual", residual);
    const decoder::Linear layer = linear.view();
    const ConstMatrix flat = view_flat("x", x);
    require_like("x, flattened,", flat, residual_view.dtype, 1,
                 residual_view.rows * layer.weight.k());
    Matrix y_view;
    Tensor y = allocate(residual.sizes().vec(), flat.dtype, y_view);
    decoder::add_linear({flat.data, flat.dtype, residual_view.rows, layer.weight.k()}, layer,
                        residual_view, y_view, arithmetic.parse());
    return y;
  }

  LinearArguments linear;
  ArithmeticArguments arithmetic;
};

// A norm, gate, up and down, and the arithmetic.
struct MlpArguments {
  explicit MlpArguments(Stack& stack)
      : norm(stack), gate(stack), up(stack), down(stack), arithmetic(stack) {}

  Tensor add(Tensor& x) {
    const ConstMatrix x_view = view_dense("x", x);
    Matrix y_view;
    Tensor y = allocate(x.sizes().vec(), x_view.dtype, y_view);
    decoder::add_gated_mlp(x_view, norm.required(x_view.dtype, x_view.cols),
                           {gate.view(), up.view(), down.view()}, y_view, arithmetic.parse());
    return y;
  }

  NormArguments norm;
  LinearArguments gate, up, down;
  ArithmeticArguments arithmetic;
};

void rms_norm_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  NormArguments norm(stack);
  values[0] = from(rms_norm(x, norm));
}

void project_heads_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  auto cos = stack.take<Tensor>();
  auto sin = stack.take<Tensor>();
  const auto results = HeadArguments(stack).project(x, cos, sin);
  for (int i = 0; i < 3; ++i) values[i] = from(results[i]);
}

void add_linear_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto residual = stack.take<Tensor>();
  auto x = stack.take<Tensor>();
  values[0] = from(OutputArguments(stack).add(residual, x));
}

void add_gated_mlp_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  values[0] = from(MlpArguments(stack).add(x));
}

void decode_layer_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  auto cos = stack.take<Tensor>();
  auto sin = stack.take<Tensor>();
  auto mask = stack.take<OptionalTensor>();
  auto key_room = stack.take<Tensor>();
  auto value_room = stack.take<Tensor>();
  const auto length = stack.take<int64_t>();
  const auto scale = stack.take<double>();
  HeadArguments heads(stack);
  OutputArguments output(stack);
  MlpArguments mlp(stack);

  auto [q, k, v] = heads.project(x, cos, sin);
  Tensor keys = append(key_room, length, k);
  Tensor held = append(value_room, length, v);
  Tensor mixed = attend(q, keys, held, scale, mask, /*causal=*/true);
  Tensor y = output.add(x, mixed);
  values[0] = from(mlp.norm.weight ? mlp.add(y) : y);
  values[1] = from(keys);
  values[2] = from(held);
}

void route_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  NormArguments norm(stack);
  auto router = stack.take<Tensor>();
  const auto count = stack.take<int64_t>();
  const auto among_chosen = stack.take<bool>();

  Tensor normed = rms_norm(x, norm);
  const ConstMatrix x_view = view_dense("x", normed);
  const ConstMatrix router_view = view_dense("router", router);
  require_like("router", router_view, x_view.dtype, router_view.rows, x_view.cols);
  if (count < 1 || count > router_view.rows) {
    refuse("count is ", count, "; there are ", router_view.rows, " experts");
  }
  Matrix index_view, weights_view;
  const Tensor index = allocate({x_view.rows, count}, DType::kInt64, index_view);
  const Tensor weights = allocate({x_view.rows, count}, DType::kFloat32, weights_view);
  decoder::route(x_view, router_view, among_chosen, index_view, weights_view, thread_count());
  values[0] = from(normed);
  values[1] = from(index);
  values[2] = from(weights);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_rms_norm", noting_refusals<rms_norm_kernel>);
  m.impl("_project_heads", noting_refusals<project_heads_kernel>);
  m.impl("_add_linear", noting_refusals<add_linear_kernel>);
  m.impl("_add_gated_mlp", noting_refusals<add_gated_mlp_kernel>);
  m.impl("_decode_layer", noting_refusals<decode_layer_kernel>);
  m.impl("_route", noting_refusals<route_kernel>);
}

}  // namespace woq::ops
