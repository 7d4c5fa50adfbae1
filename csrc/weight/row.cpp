#include "weight/row.h"

#include <algorithm>

#include "contract.h"
#include "weight/gather.h"

namespace woq {

using kernel::kPanel;
using kernel::ScaleScheme;

WeightRow::WeightRow(const WeightView& weight, int64_t n)
    : weight_(weight), format_(weight.layout().format()), n_(n) {
  const Layout& layout = weight.layout();
  for (int p = 0; p < kParameters; ++p) {
    if (!layout.has(p)) continue;
    const DType dtype = layout.dtype(p);
    if (weight.is_packed()) {
      const std::byte* first =
          weight.panel(n / kPanel) + layout.parameter_at[p] + n % kPanel * size_of(dtype);
      parameters_[p] = {first,         dtype, 1,
                        layout.groups, 0,     layout.tag.per_group[p] != 0 ? kPanel : 0};
    } else {
      const ConstMatrix& values = weight.plain().*kParameterOf[p];
      parameters_[p] = {address_of(values, n, 0), dtype, 1, layout.groups, 0, values.col_stride};
    }
  }
}

int64_t WeightRow::read_codes(int64_t first_slot, int64_t wanted, Octet* out) const {
  const int64_t count = std::min(wanted, weight_.layout().depth - first_slot) / 8;
  if (weight_.is_packed()) {
    const int64_t first_byte = first_slot * format_.bits / 8 * kPanel + 4 * (n_ % kPanel);
    words_to_octets(format_, weight_.panel(n_ / kPanel) + first_byte, kernel::kLineBytes, count,
                    out);
  } else {
    gather_octets(weight_, n_, first_slot, count, out);
  }
  return count;
}

uint16_t WeightRow::part(BlockPart part, int64_t index) const {
  if (!weight_.is_packed()) {
    return PlainRow(format_, weight_.plain().codes, n_, weight_.k()).part(part, index);
  }
  const std::byte* at = weight_.panel(n_ / kPanel) + weight_.layout().part_at[part] +
                        (index * kPanel + n_ % kPanel) * size_of(part);
  return size_of(part) == 2 ? load_unaligned<uint16_t>(at) : load_unaligned<uint8_t>(at);
}

// Adding -0, unlike adding 0, changes no value.
constexpr float kNoOffset = -0.0F;

WeightRow::Group WeightRow::block_group(int64_t index) const {
  const auto half = [&](BlockPart which) {
    return decode_fp16(part(which, index * format_.group_size / format_.block->size));
  };
  const auto times = [&](BlockPart which, int factor) {
    return half(which) * static_cast<float>(factor);
  };
  const auto zero = static_cast<float>(format_.default_zero);
  if (format_.scheme == ScaleScheme::kHalves) return {half(kBlockScales), zero, kNoOffset};
  if (format_.scheme == ScaleScheme::kHalfPairs) {
    return {half(kBlockScales), zero, half(kBlockOffsets)};
  }
  const auto sub = static_cast<uint8_t>(part(kSubScales, index));
  switch (format_.scheme) {
    case ScaleScheme::kBytes:
      return {times(kBlockScales, static_cast<int8_t>(sub)), zero, kNoOffset};
    case ScaleScheme::kBytePairs:
      return {times(kBlockScales, sub), zero, -times(kBlockOffsets, part(kSubOffsets, index))};
    case ScaleScheme::kNibblePairs:
      return {times(kBlockScales, sub & 15), zero, -times(kBlockOffsets, sub >> 4)};
    default:
      return {load_float(parameters_[kScales], 0, 0) * decode_e4m3(sub), zero, kNoOffset};
  }
}

WeightRow::Group WeightRow::group(int64_t index) const {
  if (format_.block != nullptr) return block_group(index);
  const auto value = [&](int p, float absent) {
    return weight_.layout().has(p) ? load_float(parameters_[p], 0, index) : absent;
  };
  const float scale = format_.e8m0_scales
                          ? decode_e8m0(load_integer(parameters_[kScales], 0, index))
                          : value(kScales, 1);
  return {scale, value(kZeros, static_cast<float>(format_.default_zero)),
          value(kOffsets, kNoOffset)};
}

void WeightRow::dequantize(int64_t first_slot, int64_t count, float* out) const {
  for (int64_t done = 0; done < count;) {
    const int64_t skipped = (first_slot + done) % 32;
    const int64_t taken = std::min(kChunkCodes - skipped, count - done);
    Octet octets[kChunkOctets];
    read_codes(first_slot + done - skipped, round_up(skipped + taken, 32), octets);
    decode_values(format_, reinterpret_cast<const uint8_t*>(octets) + skipped, taken, out + done);
    done += taken;
  }
  const Layout& layout = weight_.layout();
  const int64_t group_size = layout.tag.group_size != 0 ? layout.tag.group_size : layout.depth;
  for (int64_t i = 0, index = first_slot / group_size; i < count; ++index) {
    const Group g = group(std::min(index, layout.groups - 1));
    const int64_t end = std::min(count, (index + 1) * group_size - first_slot);
#pragma omp simd
    for (int64_t j = i; j < end; ++j) out[j] = (out[j] - g.zero) * g.scale + g.offset;
    i = end;
  }
}

}  // namespace woq
