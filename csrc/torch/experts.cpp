// The kernel of torch.ops.woqgemm.experts, whose schema is in python/woqgemm/experts_op.py.
#include "decoder/experts.h"

#include "arguments.h"
#include "weight/check.h"

namespace woq::ops {
namespace {

Gating parse_gating(const std::string& name) {
  if (name == "silu") return Gating::kSilu;
  if (name == "clamped_swiglu") return Gating::kClampedSwiglu;
  refuse("activation is '", name, "'; it must be 'silu' or 'clamped_swiglu'");
}

// The packed weights that lie in one buffer, where `extents` says.
class WeightTable {
 public:
  WeightTable(const ConstMatrix& bytes, const ConstMatrix& extents)
      : bytes_(bytes), extents_(extents) {
    if (bytes.dtype != DType::kUInt8 || bytes.rows != 1 || bytes.col_stride != 1) {
      refuse("packed must be a contiguous uint8 vector");
    }
    if (extents.dtype != DType::kInt64 || extents.cols != int64_t{2} * kProjections) {
      refuse("extents has shape ", shape_of(extents), "; it must be int64 [experts, 6]");
    }
  }

  WeightView operator()(int64_t expert, Projection projection) const {
    const int64_t start = load_integer(extents_, expert, int64_t{2} * projection);
    const int64_t size = load_integer(extents_, expert, int64_t{2} * projection + 1);
    if (start < 0 || size < 0 || size > bytes_.cols - start) {
      refuse("extents gives expert ", expert, " ", size, " bytes from byte ", start,
             "; packed has ", bytes_.cols);
    }
    return {address_of(bytes_, 0, start), static_cast<size_t>(size)};
  }

 private:
  ConstMatrix bytes_;
  ConstMatrix extents_;
};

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
  const ConstMatrix extents_view = view_matrix("extents", extents);
  Experts experts;
  experts.count = extents_view.rows;
  experts.weight = WeightTable(view_flat("packed", packed), extents_view);
  for (int i = 0; i < kProjections; ++i) {
    if (const OptionalTensor& bias = biases[i]) experts.biases[i] = view_matrix("a bias", *bias);
  }
  experts.gating = parse_gating(activation);
  experts.alpha = static_cast<float>(alpha);
  experts.limit = static_cast<float>(limit);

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
