// The kernel of torch.ops.woqgemm._attend, whose schema is in python/woqgemm/program/native.py.
#include "program/attention.h"

#include <torch/csrc/stable/ops.h>

#include "arguments.h"
#include "base/refuse.h"
#include "weight/elements.h"

namespace woq::ops {
namespace {

using program::Heads;

// `tensor` becomes a copy if its rows are not contiguous.
Heads view_heads(const char* name, Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.dim() != 4) refuse(name, " must be a CPU tensor of 4 dimensions");
  if (tensor.stride(3) != 1 && tensor.size(3) > 1) tensor = torch::stable::contiguous(tensor);
  int32_t number = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &number));
  const DType dtype = number == aoti_torch_dtype_bool() ? DType::kUInt8 : parse_dtype(name, number);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const int64_t bytes = size_of(dtype);
  return {static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())),
          dtype,
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3],
          strides[0] * bytes,
          strides[1] * bytes,
          strides[2] * bytes};
}

void attend_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto q = stack.take<Tensor>();
  auto k = stack.take<Tensor>();
  auto v = stack.take<Tensor>();
  auto mask = stack.take<OptionalTensor>();
  auto sinks = stack.take<OptionalTensor>();
  auto out = stack.take<Tensor>();
  const auto scale = stack.take<double>();
  const auto softcap = stack.take<double>();
  const auto causal = stack.take<bool>();
  auto ranges = stack.take<OptionalTensor>();
  const ConstMatrix range_view = ranges ? view_flat("ranges", *ranges) : ConstMatrix{};
  if (ranges && (!mask || mask->dim() != 4 || q.dim() != 4 || range_view.dtype != DType::kInt32 ||
                 range_view.cols != 2 * mask->size(0) * q.size(2))) {
    refuse("ranges must be two int32 for each query in the batch of a mask");
  }
  if (out.dim() == 4 && out.stride(3) != 1) refuse("the result needs contiguous rows");
  program::attend(
      {view_heads("q", q), view_heads("k", k), view_heads("v", v), view_heads("the result", out),
       mask ? view_heads("mask", *mask) : Heads{},
       sinks ? view_flat("sinks", *sinks) : ConstMatrix{}, static_cast<float>(scale),
       static_cast<float>(softcap), causal, static_cast<const int32_t*>(range_view.data)},
      thread_count());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_attend", noting_refusals<attend_kernel>);
}

}  // namespace woq::ops
