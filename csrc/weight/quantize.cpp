// Walks a float weight row by row, and stores what the quantizers make of each group or block.
#include <woq/quantize.h>

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <iterator>
#include <new>
#include <vector>

#include "base/parallel.h"
#include "base/rounding.h"
#include "host/host.h"
#include "weight/check.h"
#include "weight/elements.h"
#include "weight/layout.h"
#include "weight/quantize_blocks.h"
#include "weight/quantize_group.h"
#include "weight/validate.h"

namespace woq {
namespace {

// A task has about this many weights, and at least the rows of a transposed weight's cache line.
constexpr int64_t kTaskWeights = int64_t{1} << 17;
constexpr int64_t kMinTaskRows = 32;

// By format. The build reads them from python/woqgemm/codegen/formats.py, as Python does.
constexpr int64_t kUsualGroupSizes[] = {WOQ_USUAL_GROUP_SIZES};
static_assert(std::size(kUsualGroupSizes) == std::size(kFormats));

// One row at a time as fp32, padded with zeros.
class RowReader {
 public:
  RowReader(const ConstMatrix& weight, int64_t padding)
      : weight_(weight),
        values_(round_up(weight.cols, padding)),
        dense_(values_.size() * size_of(weight.dtype)) {}

  const std::vector<float>& values() const { return values_; }

  // Returns whether every value is finite.
  bool load(int64_t row) {
    static_assert(GroupQuantizer::kPadding % kernel::kStep == 0);
    const auto count = static_cast<int64_t>(values_.size());
    const std::byte* source = address_of(weight_, row, 0);
    if (weight_.col_stride != 1 || weight_.cols != count) {
      copy_elements(source, weight_.col_stride, dense_.data(), 1, weight_.cols,
                    size_of(weight_.dtype));
      source = dense_.data();
    }
    float* values = values_.data();
    stages_.widen(source, weight_.dtype, count, values);
    int bad = 0;
#pragma omp simd reduction(| : bad)
    for (int64_t k = 0; k < count; ++k) bad |= std::abs(values[k]) <= FLT_MAX ? 0 : 1;
    return bad == 0;
  }

 private:
  const kernel::DataStages& stages_ = data_stages(host_machine());
  ConstMatrix weight_;
  std::vector<float> values_;
  std::vector<std::byte> dense_;
};

void store_codes(const int32_t* codes, int64_t k, const PlainRowWriter& out) {
  for (int64_t first = 0; first < k; first += kChunkCodes) {
    const int64_t count = std::min(kChunkCodes, k - first);
    Octet octets[kChunkOctets] = {};
    auto* const bytes = reinterpret_cast<uint8_t*>(octets);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) bytes[i] = static_cast<uint8_t>(codes[first + i]);
    out.write(first / 8, ceil_div(count, 8), octets);
  }
}

void store_group(const GroupResult& result, const WeightBuffers& out, int64_t row, int64_t group) {
  if (out.scales.dtype == DType::kUInt8) {
    *address_of(out.scales, row, group) = static_cast<std::byte>(static_cast<int>(result.scale));
  } else {
    store_float(out.scales, row, group, result.scale);
  }
  if (out.zeros.present()) *address_of(out.zeros, row, group) = static_cast<std::byte>(result.zero);
}

enum class Outcome : uint8_t { kDone, kNotFinite, kTooLarge, kOutOfMemory };

Outcome quantize_rows(const ConstMatrix& weight, const QuantizedWeight& like,
                      const WeightBuffers& out, const GroupQuantizer& quantizer, int64_t begin,
                      int64_t end) {
  const FormatInfo& format = info_of(like.format);
  RowReader reader(weight, format.block != nullptr ? format.block->size : GroupQuantizer::kPadding);
  const float* values = reader.values().data();
  const auto padded = static_cast<int64_t>(reader.values().size());
  const int64_t group_size = like.group_size == 0 ? padded : like.group_size;
  std::vector<int32_t> codes(padded);
  for (int64_t row = begin; row < end; ++row) {
    if (!reader.load(row)) return Outcome::kNotFinite;
    const PlainRowWriter writer(format, out.codes, row);
    if (format.block != nullptr) {
      const float scale = format.takes_scales ? row_scale_for(values, padded) : 1;
      if (format.takes_scales) store_float(out.scales, row, 0, scale);
      if (!quantize_blocks(format, values, weight.cols, scale, writer, codes.data())) {
        return Outcome::kTooLarge;
      }
    } else {
      for (int64_t group = 0; group < out.scales.cols; ++group) {
        const int64_t k = group * group_size;
        const int64_t count = std::min(group_size, padded - k);
        store_group(quantizer(values + k, count, codes.data() + k), out, row, group);
      }
    }
    // A stream's last byte is filled with the code of zero.
    store_codes(codes.data(), format.block != nullptr ? weight.cols : padded, writer);
  }
  return Outcome::kDone;
}

void refuse_first_non_finite(const ConstMatrix& weight) {
  RowReader reader(weight, GroupQuantizer::kPadding);
  const std::vector<float>& values = reader.values();
  for (int64_t row = 0; row < weight.rows; ++row) {
    if (reader.load(row)) continue;
    const auto bad = std::find_if(values.begin(), values.end(),
                                  [](float value) { return !std::isfinite(value); });
    refuse("weight[", row, ", ", bad - values.begin(), "] is ",
           std::isnan(*bad) ? "NaN" : "infinite in fp32", "; only finite values can be quantized");
  }
}

}  // namespace

QuantizedWeight describe_quantized(const ConstMatrix& weight, Format format,
                                   const QuantizeOptions& options) {
  if (!is_float(weight.dtype)) {
    refuse("weight has dtype ", name_of(weight.dtype), "; it must be a floating-point type");
  }
  const int64_t n = weight.rows;
  const int64_t k = weight.cols;
  check_format(format);
  const FormatInfo& info = info_of(format);
  QuantizedWeight like;
  like.format = format;
  like.in_features = k;
  like.group_size = options.group_size;
  if (like.group_size == kDefaultGroupSize)
    like.group_size = kUsualGroupSizes[static_cast<int>(format)];
  if (like.group_size == 0) like.group_size = info.group_size;
  check_sizes(format, n, k, like.group_size);
  if (!options.symmetric && !info.takes_zeros) {
    refuse("symmetric is false, but ", info.name, " has no zero points");
  }

  const bool one_scale = like.group_size == 0 || info.block != nullptr;
  const DType float_type = one_scale ? DType::kFloat32 : DType::kBFloat16;
  const int64_t groups = one_scale ? 1 : count_groups(k, like.group_size);
  like.codes = ConstMatrix(nullptr, code_type(format), n, info.code_bytes(k));
  if (info.takes_scales) {
    like.scales = ConstMatrix(nullptr, info.e8m0_scales ? DType::kUInt8 : float_type, n, groups);
  }
  if (!options.symmetric) like.zeros = ConstMatrix(nullptr, code_type(format), n, groups);
  return like;
}

QuantizedWeight quantize(const ConstMatrix& weight, Format format, const WeightBuffers& out,
                         const QuantizeOptions& options) {
  check_view("weight", weight);
  QuantizedWeight result = describe_quantized(weight, format, options);
  constexpr const char* kWhy = "describe_quantized() gives";
  check_buffer("out.codes", out.codes, result.codes, kWhy);
  if (info_of(format).takes_scales) check_buffer("out.scales", out.scales, result.scales, kWhy);
  check_buffer("out.zeros", out.zeros, result.zeros, kWhy);
  result.codes = out.codes;
  if (info_of(format).takes_scales) result.scales = out.scales;
  result.zeros = out.zeros;

  const GroupQuantizer quantizer(info_of(format), options.symmetric,
                                 out.scales.dtype == DType::kBFloat16);
  const int64_t task_rows =
      std::max(kMinTaskRows, kTaskWeights / std::max<int64_t>(weight.cols, 1));
  std::atomic<Outcome> outcome = Outcome::kDone;
  parallel_for(ceil_div(weight.rows, task_rows), options.threads, [&](int64_t task) {
    if (outcome != Outcome::kDone) return;
    const int64_t end = std::min((task + 1) * task_rows, weight.rows);
    try {
      const Outcome own = quantize_rows(weight, result, out, quantizer, task * task_rows, end);
      if (own != Outcome::kDone) outcome = own;
    } catch (const std::bad_alloc&) {
      outcome = Outcome::kOutOfMemory;
    }
  });
  if (outcome == Outcome::kOutOfMemory) throw std::bad_alloc();
  if (outcome != Outcome::kDone) refuse_first_non_finite(weight);
  if (outcome == Outcome::kTooLarge) {
    refuse("weight has values too large for the float16 scales of ", info_of(format).name);
  }
  return result;
}

}  // namespace woq
