// The kernels of torch.ops.woqgemm, whose schemas are in python/woqgemm/ops.py. `Weight` is
// PlainArguments or PackedArguments. A std::invalid_argument reaches Python as a ValueError.
#include <woq/linear.h>
#include <woq/quantize.h>

#include "arguments.h"
#include "base/names.h"
#include "weight/check.h"
#include "weight/layout.h"

namespace woq::ops {
namespace {

using torch::stable::detail::from;

// A weight's sizes. A plain one is checked first, since the result is allocated from them.
QuantizedWeight describe(const QuantizedWeight& weight) { return validate(weight); }
QuantizedWeight describe(const PackedWeight& weight) { return weight.describe(); }
int64_t out_features(const QuantizedWeight& weight) { return weight.codes.rows; }
int64_t out_features(const PackedWeight& weight) { return weight.describe().codes.rows; }

DType result_dtype(const OptionalDType& out_dtype, DType otherwise) {
  if (!out_dtype) return otherwise;
  const DType dtype = parse_dtype("out_dtype", *out_dtype);
  check_activation_type("out_dtype", dtype);
  return dtype;
}

// A tensor of the shape and type of `like`, if that is present.
OptionalTensor allocate_like(const ConstMatrix& like, Matrix& view) {
  if (!like.present()) return std::nullopt;
  return allocate({like.rows, like.cols}, like.dtype, view);
}

template <typename View>
Tensor multiply(Tensor& x, const View& weight, const OptionalDType& out_dtype,
                const Options& options) {
  if (x.dim() == 0) refuse("x is a scalar; it must have shape [..., K]");
  const ConstMatrix x_view = view_rows("x", x);
  Shape shape = x.sizes().vec();
  shape.back() = out_features(weight);
  Matrix y_view;
  Tensor y = allocate(shape, result_dtype(out_dtype, x_view.dtype), y_view);
  woq_linear(x_view, weight, y_view, options);
  return y;
}

template <typename Weight>
void linear_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  OptionalTensor bias;
  const Weight weight(stack, &bias);
  const OptionArguments options(stack);

  values[0] = from(multiply(x, weight.view(), options.out_dtype, options.parse(bias)));
}

void direct_linear_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto x = stack.take<Tensor>();
  const auto packed = stack.take<Tensor>();
  const auto bias = stack.take<OptionalTensor>();
  const auto precision = stack.take<std::string>();
  values[0] = from(multiply(x, view_packed(packed), std::nullopt, parse_options(bias, precision)));
}

template <typename Weight>
void mxfp4_linear_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const auto x_codes = stack.take<Tensor>();
  const auto x_scales = stack.take<Tensor>();
  const auto x_features = stack.take<int64_t>();
  OptionalTensor bias;
  const Weight weight(stack, &bias);
  const OptionArguments options(stack);

  QuantizedWeight x;
  x.format = Format::kMxfp4;
  x.codes = view_matrix("x.codes", x_codes);
  x.scales = view_group_values("x.scales", x_scales);
  x.in_features = x_features;
  const auto weight_view = weight.view();
  Matrix y_view;
  const Tensor y = allocate({x.codes.rows, out_features(weight_view)},
                            result_dtype(options.out_dtype, DType::kFloat32), y_view);
  woq_linear(x, weight_view, y_view, options.parse(bias));
  values[0] = from(y);
}

template <typename Weight>
void dequantize_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const Weight weight(stack);
  auto rows = stack.take<OptionalTensor>();
  const auto out_dtype = stack.take<OptionalDType>();

  const auto weight_view = weight.view();
  const QuantizedWeight sizes = describe(weight_view);
  Shape shape = {sizes.codes.rows};
  ConstMatrix rows_view;
  if (rows) {
    shape = rows->sizes().vec();
    rows_view = view_flat("rows", *rows);
  }
  shape.push_back(sizes.in_features);
  Matrix out_view;
  const Tensor out = allocate(shape, result_dtype(out_dtype, DType::kFloat32), out_view);
  dequantize(weight_view, out_view, rows_view, thread_count());
  values[0] = from(out);
}

template <typename Weight>
void explain_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const Weight weight(stack);
  const auto m = stack.take<int64_t>();
  const auto dtype = stack.take<int32_t>();
  const OptionArguments options(stack);

  const DType x_dtype = parse_dtype("x", dtype);
  values[0] = from(explain(weight.view(), m, x_dtype, result_dtype(options.out_dtype, x_dtype),
                           options.parse(std::nullopt)));
}

void validate_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  validate(PlainArguments(stack).view());
}

void packed_size_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const PlainArguments weight(stack);
  values[0] = from(static_cast<int64_t>(packed_size(weight.view())));
}

void pack_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const PlainArguments weight(stack);
  const QuantizedWeight weight_view = weight.view();
  const size_t size = packed_size(weight_view);
  Matrix bytes;
  const Tensor packed = allocate({static_cast<int64_t>(size)}, DType::kUInt8, bytes);
  pack_into(weight_view, bytes.data, size, thread_count());
  values[0] = from(packed);
}

// The stack has room for the results, however few the arguments.
void unpack_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto packed = Stack(values).take<Tensor>();
  const PackedWeight weight = view_packed(packed);
  const QuantizedWeight like = weight.describe();
  WeightBuffers out;
  const Tensor codes = allocate({like.codes.rows, like.codes.cols}, like.codes.dtype, out.codes);
  const Tensor scales =
      allocate({like.codes.rows, like.scales.cols}, like.scales.dtype, out.scales);
  const OptionalTensor zeros = allocate_like(like.zeros, out.zeros);
  const OptionalTensor offsets = allocate_like(like.offsets, out.offsets);
  OptionalTensor g_idx;
  if (like.g_idx.present()) g_idx = allocate({like.g_idx.cols}, like.g_idx.dtype, out.g_idx);
  unpack(weight, out, thread_count());
  values[0] = from(codes);
  values[1] = from(scales);
  values[2] = from(zeros);
  values[3] = from(offsets);
  values[4] = from(g_idx);
}

void read_tag_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto packed = Stack(values).take<Tensor>();
  const QuantizedWeight tag = view_packed(packed).describe();
  values[0] = from(std::string(info_of(tag.format).name));
  values[1] = from(tag.group_size);
  values[2] = from(tag.in_features);
  values[3] = from(tag.codes.rows);
}

void quantize_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const auto weight = stack.take<Tensor>();
  const auto name = stack.take<std::string>();
  QuantizeOptions options;
  options.group_size = stack.take<int64_t>();
  options.symmetric = stack.take<bool>();
  options.threads = thread_count();

  const Format format = format_named("format", name);
  const ConstMatrix weight_view = view_matrix("weight", weight);
  const QuantizedWeight like = describe_quantized(weight_view, format, options);
  WeightBuffers out;
  std::vector<Tensor> results = {
      allocate({like.codes.rows, like.codes.cols}, like.codes.dtype, out.codes),
      allocate({like.codes.rows, like.scales.cols}, like.scales.dtype, out.scales)};
  if (!options.symmetric) {
    results.push_back(allocate({like.zeros.rows, like.zeros.cols}, like.zeros.dtype, out.zeros));
  }
  quantize(weight_view, format, out, options);
  values[0] = from(results);
}

void describe_machine_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  values[0] = from(describe_machine());
}

void was_refusal_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto message = Stack(values).take<std::string>();
  values[0] = from(!message.empty() && message == last_refusal());
}

}  // namespace

// For every device, so that a tensor on a wrong one is refused by name.
STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("linear", noting_refusals<linear_kernel<PlainArguments>>);
  m.impl("linear_packed", noting_refusals<linear_kernel<PackedArguments>>);
  m.impl("_direct_linear", noting_refusals<direct_linear_kernel>);
  m.impl("mxfp4_linear", noting_refusals<mxfp4_linear_kernel<PlainArguments>>);
  m.impl("mxfp4_linear_packed", noting_refusals<mxfp4_linear_kernel<PackedArguments>>);
  m.impl("dequantize", noting_refusals<dequantize_kernel<PlainArguments>>);
  m.impl("dequantize_packed", noting_refusals<dequantize_kernel<PackedArguments>>);
  m.impl("explain", noting_refusals<explain_kernel<PlainArguments>>);
  m.impl("explain_packed", noting_refusals<explain_kernel<PackedArguments>>);
  m.impl("validate", noting_refusals<validate_kernel>);
  m.impl("packed_size", noting_refusals<packed_size_kernel>);
  m.impl("pack", noting_refusals<pack_kernel>);
  m.impl("unpack", noting_refusals<unpack_kernel>);
  m.impl("read_tag", noting_refusals<read_tag_kernel>);
  m.impl("quantize", noting_refusals<quantize_kernel>);
  m.impl("describe_machine", noting_refusals<describe_machine_kernel>);
  m.impl("_was_refusal", was_refusal_kernel);
}

}  // namespace woq::ops
