#include "arguments.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/memory.h"
#include "base/names.h"
#include "weight/check.h"
#include "weight/elements.h"
#include "weight/layout.h"

namespace woq::ops {
namespace {

// The stable ABI's number for each DType.
const std::array<int32_t, 9>& torch_dtypes() {
  static const std::array<int32_t, 9> dtypes = {
      aoti_torch_dtype_float32(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float16(),
      aoti_torch_dtype_float64(), aoti_torch_dtype_int8(),     aoti_torch_dtype_uint8(),
      aoti_torch_dtype_int16(),   aoti_torch_dtype_int32(),    aoti_torch_dtype_int64()};
  return dtypes;
}

std::string shape_of(const Tensor& tensor) {
  std::string text;
  for (const int64_t size : tensor.sizes()) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "[" + text + "]";
}

// The data and the type of a dense CPU tensor, as a 1 x 1 matrix.
ConstMatrix view_first(const char* name, const Tensor& tensor) {
  if (!tensor.is_cpu()) {
    refuse(name, " is on ", tensor.is_cuda() ? "a CUDA" : "another",
           " device; woqgemm needs CPU tensors");
  }
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  if (layout != aoti_torch_layout_strided()) {
    refuse(name, " has a sparse or opaque layout; it must be strided, as to_dense() makes it");
  }
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return {tensor.const_data_ptr(), parse_dtype(name, dtype), 1, 1, 0, 0};
}

ConstMatrix view_vector(const char* name, const OptionalTensor& tensor) {
  if (!tensor) return {};
  ConstMatrix view = view_first(name, *tensor);
  if (tensor->dim() != 1) refuse(name, " has shape ", shape_of(*tensor), "; it must be a vector");
  view.cols = tensor->size(0);
  view.col_stride = tensor->stride(0);
  return view;
}

// The linear operators have their bias between the weight's tensors and its layout.
Stack& take_bias(Stack& stack, OptionalTensor* bias) {
  if (bias != nullptr) *bias = stack.take<OptionalTensor>();
  return stack;
}

}  // namespace

std::string& last_refusal() {
  thread_local std::string message;
  return message;
}

// LibTorch 2.13's own conversion leaks a copy of every string.
template <>
std::string Stack::take<std::string>() {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle(take<StringHandle>(),
                                                                             torch_delete_string);
  size_t length = 0;
  const char* text = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle.get(), &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle.get(), &text));
  return {text, length};
}

DType parse_dtype(const char* name, int32_t dtype) {
  const auto& dtypes = torch_dtypes();
  const auto* found = std::find(dtypes.begin(), dtypes.end(), dtype);
  if (found == dtypes.end()) {
    refuse(name, " has dtype ", static_cast<torch::headeronly::ScalarType>(dtype),
           "; woqgemm reads only floats of 16 bits or more, signed integers and uint8");
  }
  return static_cast<DType>(found - dtypes.begin());
}

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

ConstMatrix view_matrix(const char* name, const Tensor& tensor) {
  const ConstMatrix first = view_first(name, tensor);
  const auto sizes = tensor.sizes();
  if (sizes.size() != 2) refuse(name, " has shape ", shape_of(tensor), "; it must be a matrix");
  const auto strides = tensor.strides();
  return {first.data, first.dtype, sizes[0], sizes[1], strides[0], strides[1]};
}

ConstMatrix view_rows(const char* name, Tensor& tensor) {
  ConstMatrix view = view_first(name, tensor);
  const auto sizes = tensor.sizes();
  if (sizes.empty()) return view;
  const auto strides = tensor.strides();
  view.cols = sizes.back();
  view.col_stride = strides.back();
  view.row_stride = view.cols;
  for (size_t i = sizes.size() - 1; i-- > 0;) {
    if (view.rows == 1 && sizes[i] != 1) {
      view.row_stride = strides[i];
    } else if (sizes[i] != 1 && strides[i] != view.rows * view.row_stride && tensor.numel() != 0) {
      tensor = torch::stable::contiguous(tensor);
      return view_rows(name, tensor);
    }
    view.rows *= sizes[i];
  }
  return view;
}

ConstMatrix view_group_values(const char* name, const OptionalTensor& tensor) {
  if (!tensor) return {};
  if (tensor->dim() > 1) return view_matrix(name, *tensor);
  ConstMatrix view = view_first(name, *tensor);
  if (tensor->dim() == 1) {
    view.rows = tensor->size(0);
    view.row_stride = tensor->stride(0);
  }
  return view;
}

ConstMatrix view_flat(const char* name, Tensor& tensor) {
  const ConstMatrix view = view_first(name, tensor);
  if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
  return {tensor.const_data_ptr(), view.dtype, 1, tensor.numel()};
}

PackedWeight view_packed(const Tensor& packed) {
  const ConstMatrix first = view_first("packed", packed);
  if (first.dtype != DType::kUInt8 || packed.dim() != 1 || !packed.is_contiguous()) {
    refuse("packed is ", name_of(first.dtype), " ", shape_of(packed),
           "; it must be the contiguous uint8 vector that pack() made");
  }
  return PackedWeight::view(first.data, static_cast<size_t>(packed.numel()));
}

Tensor allocate(const Shape& shape, DType dtype, Matrix& view) {
  const auto failure = [&] {
    auto bytes = static_cast<double>(size_of(dtype));
    for (const int64_t size : shape) bytes *= static_cast<double>(size);
    return AllocationFailure(bytes, " for the result; ask for fewer rows at once");
  };
  Shape strides(shape.size(), 1);
  int64_t rows = 1;
  for (size_t i = shape.size() - 1; i-- > 0;) {
    if (__builtin_mul_overflow(strides[i + 1], std::max<int64_t>(shape[i + 1], 1), &strides[i]) ||
        __builtin_mul_overflow(rows, shape[i], &rows)) {
      throw failure();
    }
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(), strides.data(),
                               torch_dtypes().at(static_cast<size_t>(dtype)),
                               aoti_torch_device_type_cpu(), 0, &handle) != AOTI_TORCH_SUCCESS) {
    throw failure();
  }
  Tensor tensor(handle);
  view = Matrix(tensor.mutable_data_ptr(), dtype, rows, shape.back());
  return tensor;
}

LayoutArguments::LayoutArguments(Stack& stack)
    : format(stack.take<std::string>()),
      group_size(stack.take<int64_t>()),
      in_features(stack.take<int64_t>()) {}

PlainArguments::PlainArguments(Stack& stack, OptionalTensor* bias)
    : codes_(stack.take<Tensor>()),
      scales_(stack.take<Tensor>()),
      zeros_(stack.take<OptionalTensor>()),
      offsets_(stack.take<OptionalTensor>()),
      g_idx_(stack.take<OptionalTensor>()),
      layout_(take_bias(stack, bias)) {}

QuantizedWeight PlainArguments::view() const {
  QuantizedWeight weight;
  weight.format = format_named("format", layout_.format);
  weight.codes = view_matrix("codes", codes_);
  weight.scales = view_group_values("scales", scales_);
  weight.zeros = view_group_values("zeros", zeros_);
  weight.offsets = view_group_values("offsets", offsets_);
  weight.g_idx = view_vector("g_idx", g_idx_);
  weight.group_size = layout_.group_size;
  weight.in_features = layout_.in_features;
  if (weight.in_features < 0) refuse("in_features is ", weight.in_features, "; it must be K");
  return weight;
}

PackedArguments::PackedArguments(Stack& stack, OptionalTensor* bias)
    : packed_(stack.take<Tensor>()),
      layout_(take_bias(stack, bias)),
      out_features_(stack.take<int64_t>()) {}

PackedWeight PackedArguments::view() const {
  PackedWeight weight = view_packed(packed_);
  const QuantizedWeight tag = weight.describe();
  const Format format = format_named("format", layout_.format);
  const int64_t k = tag.in_features;
  const auto span = [&](int64_t group_size) {
    const int64_t size = group_size == 0 ? info_of(format).group_size : group_size;
    return size == 0 ? k : std::min(size, k);
  };
  if (format != tag.format || out_features_ != tag.codes.rows || layout_.in_features != k ||
      span(layout_.group_size) != span(tag.group_size)) {
    refuse("packed holds ", info_of(tag.format).name, " [", tag.codes.rows, ", ", k,
           "] with group_size=", tag.group_size, ", but the call says ", layout_.format, " [",
           out_features_, ", ", layout_.in_features, "] with group_size=", layout_.group_size);
  }
  return weight;
}

OptionArguments::OptionArguments(Stack& stack)
    : precision(stack.take<std::string>()),
      out_dtype(stack.take<OptionalDType>()),
      batch_invariant(stack.take<bool>()) {}

Options parse_options(const OptionalTensor& bias, const std::string& precision) {
  Options options;
  options.bias = view_vector("bias", bias);
  options.precision = precision_named("precision", precision);
  options.threads = thread_count();
  return options;
}

Options OptionArguments::parse(const OptionalTensor& bias) const {
  Options options = parse_options(bias, precision);
  options.batch_invariant = batch_invariant;
  return options;
}

}  // namespace woq::ops
