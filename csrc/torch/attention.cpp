// The kernels of attention and its cache, whose schemas are in
// python/woqgemm/integrations/decoder_ops.py.
#include "decoder/attention.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "arguments.h"
#include "attention.h"
#include "decoder/stages.h"
#include "weight/check.h"
#include "weight/elements.h"

namespace woq::ops {
namespace {

using decoder::Heads;
using torch::stable::detail::from;

int32_t dtype_number(const Tensor& tensor) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

std::string shape_of(const Heads& heads) {
  return "[" + std::to_string(heads.batch) + ", " + std::to_string(heads.heads) + ", " +
         std::to_string(heads.positions) + ", " + std::to_string(heads.size) + "]";
}

// `tensor` becomes a copy if its rows are not contiguous.
Heads view_heads(const char* name, Tensor& tensor, int32_t dtype) {
  if (!tensor.is_cpu() || tensor.dim() != 4 || dtype_number(tensor) != dtype) {
    refuse(name, " must be a CPU tensor of 4 dimensions, with the type that the others need");
  }
  if (tensor.stride(3) != 1 && tensor.size(3) > 1) tensor = torch::stable::contiguous(tensor);
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const auto bytes = static_cast<int64_t>(aoti_torch_dtype_element_size(dtype));
  return {static_cast<const std::byte*>(tensor.const_data_ptr()),
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3],
          strides[0] * bytes,
          strides[1] * bytes,
          strides[2] * bytes};
}

void check_shapes(const decoder::Attention& problem) {
  const Heads &q = problem.q, &k = problem.k, &v = problem.v;
  if (k.batch != q.batch || k.size != q.size || k.heads == 0 || q.heads == 0 ||
      q.heads % k.heads != 0 || v.batch != k.batch || v.heads != k.heads ||
      v.positions != k.positions) {
    refuse("q, k and v have shapes ", shape_of(q), ", ", shape_of(k), " and ", shape_of(v),
           ", which do not fit together");
  }
  for (const int64_t size : {k.size, v.size}) {
    if (size == 0 || size % decoder::kHeadStep != 0 || size > decoder::kMaxHeadSize) {
      refuse("a head has size ", size, "; it must be a multiple of ", decoder::kHeadStep, " up to ",
             decoder::kMaxHeadSize);
    }
  }
}

void add_sequence(decoder::Attention& problem, const decoder::Sequence& sequence) {
  constexpr int64_t kMaxKeys = std::numeric_limits<int32_t>::max() / 2;
  if (sequence.keys > kMaxKeys)
    refuse("there are ", sequence.keys, " keys; the most is ", kMaxKeys);
  problem.sequences.push_back(sequence);
}

Tensor run(const decoder::Attention& problem) {
  Matrix out;
  const Heads& q = problem.q;
  Tensor result = allocate({q.batch, q.positions, q.heads, problem.v.size}, problem.dtype, out);
  decoder::attend(problem, static_cast<std::byte*>(out.data), thread_count());
  return result;
}

decoder::Attention view_problem(Tensor& q, Tensor& k, Tensor& v, double scale) {
  const int32_t number = dtype_number(q);
  const DType dtype = parse_dtype("q", number);
  check_activation_type("q", dtype);
  decoder::Attention problem{view_heads("q", q, number), view_heads("k", k, number),
                             view_heads("v", v, number), dtype,
                             static_cast<float>(scale),  {}};
  check_shapes(problem);
  return problem;
}

void attend_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto q = stack.take<Tensor>();
  auto k = stack.take<Tensor>();
  auto v = stack.take<Tensor>();
  const auto scale = stack.take<double>();
  auto mask = stack.take<OptionalTensor>();
  const auto causal = stack.take<bool>();
  values[0] = from(attend(q, k, v, scale, mask, causal));
}

// Where each sequence starts, and then where the last one ends.
std::vector<int64_t> read_starts(const char* name, Tensor& tensor, int64_t end) {
  const ConstMatrix view = view_flat(name, tensor);
  if (is_float(view.dtype)) refuse(name, " must hold integers");
  std::vector<int64_t> starts(view.cols);
  for (int64_t i = 0; i < view.cols; ++i) starts[i] = load_integer(view, 0, i);
  if (starts.empty() || starts[0] != 0 || starts.back() != end ||
      !std::is_sorted(starts.begin(), starts.end())) {
    refuse(name, " must rise from 0 to ", end);
  }
  return starts;
}

void attend_paged_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto queries = stack.take<Tensor>();
  auto held_keys = stack.take<Tensor>();
  auto held_values = stack.take<Tensor>();
  const auto scale = stack.take<double>();
  auto query_starts = stack.take<Tensor>();
  auto key_starts = stack.take<Tensor>();
  auto key_rows = stack.take<OptionalTensor>();

  decoder::Attention problem = view_problem(queries, held_keys, held_values, scale);
  problem.causal = true;
  if (problem.q.batch != 1) refuse("q has shape ", shape_of(problem.q), "; its batch must be 1");
  int64_t keys = problem.k.positions;
  if (key_rows) {
    const ConstMatrix rows = view_flat("key_rows", *key_rows);
    if (rows.dtype != DType::kInt64) refuse("key_rows must be int64");
    problem.key_rows = static_cast<const int64_t*>(rows.data);
    for (int64_t i = 0; i < rows.cols; ++i) {
      const int64_t row = problem.key_rows[i];
      if (row < 0 || row >= keys) refuse("key_rows holds ", row, "; k has ", keys, " positions");
    }
    keys = rows.cols;
  }
  const auto q = read_starts("query_starts", query_starts, problem.q.positions);
  const auto k = read_starts("key_starts", key_starts, keys);
  if (q.size() != k.size()) refuse("query_starts and key_starts differ in length");
  for (size_t i = 0; i + 1 < q.size(); ++i) {
    add_sequence(problem, {0, q[i], q[i + 1] - q[i], k[i], k[i + 1] - k[i]});
  }
  values[0] = from(run(problem));
}

void append_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto key_room = stack.take<Tensor>();
  auto value_room = stack.take<Tensor>();
  const auto length = stack.take<int64_t>();
  auto k = stack.take<Tensor>();
  auto v = stack.take<Tensor>();

  const Tensor keys = append(key_room, length, k);
  const Tensor held = append(value_room, length, v);
  values[0] = from(keys);
  values[1] = from(held);
}

}  // namespace

Tensor attend(Tensor& queries, Tensor& k, Tensor& v, double scale, OptionalTensor& mask,
              bool causal) {
  decoder::Attention problem = view_problem(queries, k, v, scale);
  problem.causal = causal;
  const Heads& q = problem.q;
  if (mask) {
    Heads& seen = problem.mask = view_heads("mask", *mask, aoti_torch_dtype_bool());
    if ((seen.batch != 1 && seen.batch != q.batch) || seen.heads != 1 ||
        (seen.positions != 1 && seen.positions != q.positions) ||
        seen.size != problem.k.positions) {
      refuse("mask has shape ", shape_of(seen), "; it must broadcast to [", q.batch, ", 1, ",
             q.positions, ", ", problem.k.positions, "]");
    }
    if (seen.batch == 1) seen.batch_stride = 0;
    if (seen.positions == 1) seen.position_stride = 0;
  }
  for (int64_t i = 0; i < q.batch; ++i) {
    add_sequence(problem, {i, 0, q.positions, 0, problem.k.positions});
  }
  return run(problem);
}

Tensor append(Tensor& room, int64_t length, Tensor& tensor) {
  if (!room.is_contiguous()) refuse("a cache's room must be contiguous");
  const Heads to = view_heads("a cache's room", room, dtype_number(room));
  const Heads added = view_heads("what is appended", tensor, dtype_number(room));
  if (added.batch != to.batch || added.heads != to.heads || added.size != to.size || length < 0 ||
      length > to.positions - added.positions) {
    refuse(shape_of(added), " does not fit behind position ", length, " of ", shape_of(to));
  }
  const size_t row_bytes = to.size * room.element_size();
  for (int64_t i = 0; i < to.batch * to.heads; ++i) {
    for (int64_t position = 0; position < added.positions; ++position) {
      std::memcpy(const_cast<std::byte*>(to.at(i / to.heads, i % to.heads, length + position)),
                  added.at(i / to.heads, i % to.heads, position), row_bytes);
    }
  }
  const int64_t sizes[] = {to.batch, to.heads, length + added.positions, to.size};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(room.get(), 4, sizes, room.strides().data(), 0, &handle));
  return Tensor(handle);
}

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_attend", noting_refusals<attend_kernel>);
  m.impl("_attend_paged", noting_refusals<attend_paged_kernel>);
  m.impl("_append", noting_refusals<append_kernel>);
}

}  // namespace woq::ops
