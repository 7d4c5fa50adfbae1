// <woq/woq.h>, in terms of the C++ interface.
#include <woq/linear.h>
#include <woq/quantize.h>
#include <woq/woq.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <new>

#include "base/memory.h"
#include "weight/check.h"
#include "weight/elements.h"

struct woq_packed {
  woq::PackedWeight weight;
};

namespace woq {
namespace {

template <typename Body>
woq_status guarded(woq_error* error, const Body& body) noexcept {
  const auto report = [&](woq_status status, const char* text) {
    if (error != nullptr)
      static_cast<void>(std::snprintf(error->text, sizeof(error->text), "%s", text));
    return status;
  };
  try {
    body();
    return WOQ_OK;
  } catch (const std::invalid_argument& refusal) {
    return report(WOQ_INVALID_ARGUMENT, refusal.what());
  } catch (const std::bad_alloc&) {
    return report(WOQ_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& failure) {
    return report(WOQ_INTERNAL_ERROR, failure.what());
  } catch (...) {
    return report(WOQ_INTERNAL_ERROR, "an unknown exception");
  }
}

template <typename T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) refuse(name, " is NULL");
  return *pointer;
}

template <typename Make>
woq_status create(woq_packed** out, woq_error* error, const Make& make) {
  return guarded(error, [&] {
    required("out", out) = nullptr;
    *out = new woq_packed{make()};  // NOLINT(*-exception-at-new): guarded() catches it
  });
}

// Where each struct ended when it was first released.
constexpr size_t kFirstWeightSize = offsetof(woq_weight, in_features) + sizeof(int64_t);
constexpr size_t kFirstQuantizeSize = offsetof(woq_quantize_options, threads) + sizeof(int32_t);
constexpr size_t kFirstMultiplySize = offsetof(woq_multiply_options, residual) + sizeof(woq_matrix);
constexpr size_t kLargestSize = 4096;

// The caller's struct as this release has it. What an earlier one lacks is 0, and what a later one
// adds must be 0.
template <typename T>
T read_struct(const char* name, const T* given, size_t first_size) {
  T known{};
  if (given == nullptr) return known;
  const size_t size = given->struct_size;
  if (size < first_size || size > kLargestSize) {
    refuse(name, "->struct_size is ", size, "; it must be the sizeof its struct, ", sizeof(T));
  }
  const auto* const bytes = reinterpret_cast<const char*>(given);
  const size_t shared = std::min(size, sizeof(T));
  if (std::any_of(bytes + shared, bytes + size, [](char byte) { return byte != 0; })) {
    refuse(name, " sets a field that this release does not know");
  }
  std::memcpy(&known, given, shared);
  return known;
}

Matrix view_of(const woq_matrix& m) {
  const int64_t col_stride = m.col_stride != 0 ? m.col_stride : 1;
  int64_t row_stride = m.row_stride;
  if (row_stride == 0 && __builtin_mul_overflow(m.cols, col_stride, &row_stride)) {
    refuse("a matrix has ", m.cols, " columns with a stride of ", col_stride, ", which overflows");
  }
  return {const_cast<void*>(m.data),
          static_cast<DType>(m.dtype),
          m.rows,
          m.cols,
          row_stride,
          col_stride};
}

QuantizedWeight view_of(const woq_weight& from) {
  QuantizedWeight weight;
  weight.format = static_cast<Format>(from.format);
  weight.codes = view_of(from.codes);
  weight.scales = view_of(from.scales);
  weight.zeros = view_of(from.zeros);
  weight.offsets = view_of(from.offsets);
  weight.g_idx = view_of(from.g_idx);
  weight.group_size = from.group_size;
  if (from.in_features != 0) weight.in_features = from.in_features;
  return weight;
}

Matrix allocate_like(const ConstMatrix& like, Allocation& owner) {
  if (!like.present()) return {};
  owner = allocate(std::max<int64_t>(1, like.rows * like.cols * size_of(like.dtype)),
                   /*huge_pages=*/false);
  return {owner.get(), like.dtype, like.rows, like.cols};
}

PackedWeight quantize_and_pack(const ConstMatrix& weight, Format format,
                               const woq_quantize_options& from) {
  QuantizeOptions options;
  if (from.group_size != 0) options.group_size = from.group_size;
  options.symmetric = from.asymmetric == 0;
  options.threads = from.threads;
  check_view("weight", weight);
  const QuantizedWeight like = describe_quantized(weight, format, options);
  Allocation owners[3];
  WeightBuffers buffers;
  buffers.codes = allocate_like(like.codes, owners[0]);
  buffers.scales = allocate_like(like.scales, owners[1]);
  buffers.zeros = allocate_like(like.zeros, owners[2]);
  return pack(quantize(weight, format, buffers, options), options.threads);
}

}  // namespace
}  // namespace woq

using namespace woq;  // NOLINT(google-build-using-namespace): the header's functions are global

woq_status woq_pack(const woq_weight* weight, int32_t threads, woq_packed** out, woq_error* error) {
  return create(out, error, [&] {
    required("weight", weight);
    return pack(view_of(read_struct("weight", weight, kFirstWeightSize)), threads);
  });
}

woq_status woq_quantize(const woq_matrix* weight, int32_t format,
                        const woq_quantize_options* options, woq_packed** out, woq_error* error) {
  return create(out, error, [&] {
    return quantize_and_pack(view_of(required("weight", weight)), static_cast<Format>(format),
                             read_struct("options", options, kFirstQuantizeSize));
  });
}

woq_status woq_packed_view(const void* data, size_t size, woq_packed** out, woq_error* error) {
  return create(out, error, [&] { return PackedWeight::view(data, size); });
}

void woq_packed_free(woq_packed* weight) { delete weight; }

woq_status woq_packed_bytes(const woq_packed* weight, const void** data, size_t* size,
                            woq_error* error) {
  return guarded(error, [&] {
    const PackedWeight& packed = required("weight", weight).weight;
    required("data", data) = packed.data();
    required("size", size) = packed.size();
  });
}

woq_status woq_packed_shape(const woq_packed* weight, int64_t* n, int64_t* k, woq_error* error) {
  return guarded(error, [&] {
    const QuantizedWeight like = required("weight", weight).weight.describe();
    required("n", n) = like.codes.rows;
    required("k", k) = like.in_features;
  });
}

woq_status woq_multiply(const woq_matrix* x, const woq_packed* weight, const woq_matrix* y,
                        const woq_multiply_options* options, woq_error* error) {
  return guarded(error, [&] {
    const woq_multiply_options from = read_struct("options", options, kFirstMultiplySize);
    Options plain;
    plain.bias = view_of(from.bias);
    plain.precision = static_cast<Precision>(from.precision);
    plain.batch_invariant = from.batch_invariant != 0;
    plain.threads = from.threads;
    woq_linear(ConstMatrix(view_of(required("x", x))), required("weight", weight).weight,
               view_of(required("y", y)), plain,
               {static_cast<Activation>(from.activation), view_of(from.residual)});
  });
}

woq_status woq_dequantize(const woq_packed* weight, const woq_matrix* out, const woq_matrix* rows,
                          int32_t threads, woq_error* error) {
  return guarded(error, [&] {
    dequantize(required("weight", weight).weight, view_of(required("out", out)),
               rows != nullptr ? view_of(*rows) : Matrix(), threads);
  });
}
