// The kernel of torch.ops.woqgemm.experts, whose schema is in python/woqgemm/ops.py.
#include "program/experts.h"

#include "arguments.h"
#include "weight/check.h"

namespace woq::ops {
namespace {

void experts_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  auto index = stack.take<Tensor>();
  auto weights = stack.take<Tensor>();
  auto packed = stack.take<Tensor>();
  const auto extents = stack.take<Tensor>();
  std::array<OptionalTensor, kProjections> biases;
  for (OptionalTensor& bias : biases) bias = stack.take<OptionalTensor>();
  const auto activation = stack.take<std::string>();
  const auto alpha = stack.take<double>();
  const auto limit = stack.take<double>();
  const OptionArguments options(stack);

  if (x.dim() == 0 || index.dim() == 0 || weights.dim() == 0) {
    refuse("x, top_k_index and top_k_weights must not be scalars");
  }
  Experts experts{view_flat("packed", packed),
                  view_matrix("extents", extents),
                  {},
                  gate_named(activation, static_cast<float>(alpha), static_cast<float>(limit))};
  for (int i = 0; i < kProjections; ++i) {
    if (const OptionalTensor& bias = biases[i]) experts.biases[i] = view_matrix("a bias", *bias);
  }

  const Shape shape = x.sizes().vec();
  const ConstMatrix x_view = view_rows("x", x);
  const Routing routing{view_rows("top_k_index", index), view_rows("top_k_weights", weights)};
  const DType dtype =
      options.out_dtype ? parse_dtype("out_dtype", *options.out_dtype) : x_view.dtype;
  Matrix y_view;
  const Tensor y = allocate(shape, dtype, y_view);
  run_experts(x_view, routing, experts, y_view, options.parse(std::nullopt));
  values[0] = torch::stable::detail::from(y);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("experts", noting_refusals<experts_kernel>);
}

}  // namespace woq::ops
