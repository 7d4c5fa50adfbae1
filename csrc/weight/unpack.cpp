// The ways back from a weight: to its plain tensors, and to floating-point values.
#include <woq/weight.h>

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "base/rounding.h"
#include "host/host.h"
#include "weight/check.h"
#include "weight/row.h"

namespace woq {
namespace {

// Calls fn(row) for each row. A task is a panel, whose rows share cache lines when packed.
template <typename Fn>
void for_each_row(int64_t rows, int threads, const Fn& fn) {
  parallel_for(ceil_div(rows, kernel::kPanel), threads, [&](int64_t panel) {
    const int64_t end = std::min(rows, (panel + 1) * kernel::kPanel);
    for (int64_t row = panel * kernel::kPanel; row < end; ++row) fn(row);
  });
}

void unpack_codes(const WeightView& weight, const WeightRow& row, const Matrix& codes, int64_t n) {
  const Layout& layout = weight.layout();
  const PlainRowWriter out(layout.format(), codes, n);
  for (int64_t first = 0; first < layout.depth; first += kChunkCodes) {
    Octet octets[kChunkOctets];
    const int64_t count = row.read_codes(first, kChunkCodes, octets);
    if (!weight.is_reordered()) {
      out.write(first / 8, count, octets);
      continue;
    }
    for (int64_t i = 0; i < 8 * count; ++i) {
      const int64_t k = weight.k_of_slot(first + i);
      if (k >= 0) out.write_code(k, reinterpret_cast<const uint8_t*>(octets)[i]);
    }
  }
  for (const BlockPart part : kEveryBlockPart) {
    const int64_t count = layout.elements(part);
    for (int64_t i = 0; i < count; ++i) out.write_part(part, i, row.part(part, i));
  }
}

void check_rows(const ConstMatrix& rows, int64_t n) {
  check_view("rows", rows);
  if (is_float(rows.dtype) || rows.rows != 1) {
    refuse("rows is ", name_of(rows.dtype), " ", shape_of(rows),
           "; it must be one row of integers");
  }
  for (int64_t i = 0; i < rows.cols; ++i) {
    const int64_t row = load_integer(rows, 0, i);
    if (row < 0 || row >= n) refuse("rows[", i, "] is ", row, "; the weight has ", n, " rows");
  }
}

void dequantize_row(const WeightView& weight, const kernel::DataStages& stages, int64_t n,
                    const Matrix& out, int64_t out_row) {
  constexpr int64_t kChunk = 512;
  const WeightRow row(weight, n);
  const int64_t slots = weight.is_reordered() ? weight.layout().depth : weight.k();
  const int64_t size = size_of(out.dtype);
  float values[kChunk] = {};
  std::byte rounded[sizeof(values)];
  for (int64_t first = 0; first < slots; first += kChunk) {
    const int64_t count = std::min(kChunk, slots - first);
    row.dequantize(first, count, values);
    stages.store({values, 0}, nullptr, 1, count, rounded, 0, out.dtype);
    if (!weight.is_reordered()) {
      copy_elements(rounded, 1, address_of(out, out_row, first), out.col_stride, count, size);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t k = weight.k_of_slot(first + i);
      if (k >= 0) std::memcpy(address_of(out, out_row, k), rounded + i * size, size);
    }
  }
}

void dequantize_view(const WeightView& weight, const Matrix& out, const ConstMatrix& rows,
                     int threads) {
  if (rows.present()) check_rows(rows, weight.n());
  const int64_t count = rows.present() ? rows.cols : weight.n();
  check_output("out", out);
  check_activation_type("out", out.dtype);
  if (out.rows != count || out.cols != weight.k()) {
    refuse("out has shape ", shape_of(out), "; it must be [", count, ", ", weight.k(), "]");
  }
  if (weight.k() == 0) return;
  const kernel::DataStages& stages = data_stages(host_machine());
  for_each_row(count, threads, [&](int64_t i) {
    dequantize_row(weight, stages, rows.present() ? load_integer(rows, 0, i) : i, out, i);
  });
}

}  // namespace

void unpack(const PackedWeight& weight, const WeightBuffers& out, int threads) {
  const WeightView view(weight);
  const Layout& layout = view.layout();
  const QuantizedWeight wanted = describe_layout(layout);
  const auto check = [](const char* name, const Matrix& buffer, const ConstMatrix& like) {
    if (like.present()) check_buffer(name, buffer, like, "this weight unpacks to");
  };
  check("codes", out.codes, wanted.codes);
  check("scales", out.scales, wanted.scales);
  check("zeros", out.zeros, wanted.zeros);
  check("offsets", out.offsets, wanted.offsets);
  check("g_idx", out.g_idx, wanted.g_idx);

  const Matrix* const parameters[kParameters] = {&out.scales, &out.zeros, &out.offsets};
  for_each_row(view.n(), threads, [&](int64_t n) {
    const WeightRow row(view, n);
    unpack_codes(view, row, out.codes, n);
    for (int p = 0; p < kParameters; ++p) {
      if (!layout.has(p) || layout.columns(p) == 0) continue;
      const Matrix& to = *parameters[p];
      copy_elements(address_of(row.parameter(p), 0, 0), row.parameter(p).col_stride,
                    address_of(to, n, 0), to.col_stride, to.cols, size_of(to.dtype));
    }
  });
  for (int64_t slot = 0; view.is_reordered() && slot < layout.depth; ++slot) {
    const int64_t k = view.k_of_slot(slot);
    const auto group = static_cast<int32_t>(slot / layout.tag.group_size);
    if (k >= 0) std::memcpy(address_of(out.g_idx, 0, k), &group, sizeof(group));
  }
}

void dequantize(const QuantizedWeight& weight, const Matrix& out, const ConstMatrix& rows,
                int threads) {
  dequantize_view(WeightView(weight), out, rows, threads);
}

void dequantize(const PackedWeight& weight, const Matrix& out, const ConstMatrix& rows,
                int threads) {
  dequantize_view(WeightView(weight), out, rows, threads);
}

}  // namespace woq
