#include "weight/quantize_blocks.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "weight/elements.h"

namespace woq {
namespace {

using kernel::ScaleScheme;

constexpr int kMostGroups = 16;
constexpr float kLargestE2m1 = 6;

float reciprocal(float value) { return std::abs(value) < FLT_MIN ? 0 : 1 / value; }

int32_t nearest(float value, int low, int high) {
  constexpr float kRounder = 0x1.8p23F;  // floats of this size have no fraction
  value = std::min(std::max(value, static_cast<float>(low)), static_cast<float>(high));
  return static_cast<int32_t>(value + kRounder - kRounder);
}

float extreme_of(const float* values, int64_t count) {
  return *std::max_element(values, values + count,
                           [](float a, float b) { return std::abs(a) < std::abs(b); });
}

class BlockQuantizer {
 public:
  BlockQuantizer(const FormatInfo& format, const PlainRowWriter& parts, int64_t k, float row_scale)
      : format_(format),
        parts_(parts),
        groups_(format.block->size / format.group_size),
        row_groups_(ceil_div(k, format.group_size)),
        row_scale_(row_scale) {}

  bool fits() const { return fits_; }

  void quantize(int64_t block, const float* weights, int32_t* codes) {
    block_ = block;
    const int64_t size = format_.group_size;
    for (int g = 0; g < groups_; ++g) span_range(g, weights + g * size);
    store_parts();
    for (int g = 0; g < groups_; ++g) encode(g, weights + g * size, codes + g * size);
  }

 private:
  // The scale and the offset with which the codes just reach the group's extremes.
  void span_range(int g, const float* weights) {
    float low = 0;
    float high = 0;
#pragma omp simd reduction(min : low) reduction(max : high)
    for (int i = 0; i < format_.group_size; ++i) {
      low = std::min(low, weights[i]);
      high = std::max(high, weights[i]);
    }
    // A grid is longer below zero than above: the scale's sign turns that side to the extreme.
    const float extreme = -low >= high ? low : high;
    offsets_[g] = format_.has_strip_offsets() ? low : 0;
    if (format_.has_strip_offsets()) {
      scales_[g] = (high - low) / static_cast<float>((1 << format_.bits) - 1);
    } else if (format_.scheme == ScaleScheme::kE4m3) {
      scales_[g] = std::abs(extreme) / kLargestE2m1;
    } else if (format_.map == ValueMap::kTable) {
      scales_[g] = extreme / format_.values[0];
    } else {
      scales_[g] = format_.bits == 8 ? std::abs(extreme) / 127
                                     : extreme / static_cast<float>(-format_.default_zero);
    }
  }

  float store_half(BlockPart part, float value) {
    uint16_t bits = 0;
    store_float({&bits, DType::kFloat16, 1, 1}, 0, 0, value);
    parts_.write_part(part, block_, bits);
    fits_ = fits_ && std::isfinite(decode_fp16(bits));
    return fits_ ? decode_fp16(bits) : 0;
  }

  void store_sub(BlockPart part, int g, int value) const {
    const int64_t index = block_ * groups_ + g;
    if (index < row_groups_) parts_.write_part(part, index, static_cast<uint8_t>(value));
  }

  // Stores `values` as a half times integers, of which `far` is the one for their extreme.
  void store_factors(BlockPart coarse, float* values, int low, int high, int far, int* subs) {
    const float unit = store_half(coarse, extreme_of(values, groups_) / static_cast<float>(far));
    for (int g = 0; g < groups_; ++g) {
      subs[g] = nearest(values[g] * reciprocal(unit), low, high);
      values[g] = unit * static_cast<float>(subs[g]);
    }
  }

  // Leaves in scales_ and offsets_ what was stored.
  void store_parts() {
    const BlockField& field = format_.block->parts[kSubScales];
    const int levels = 1 << (field.slices[0].width + field.slices[1].width);
    int subs[kMostGroups];
    if (field.count == 0) {
      scales_[0] = store_half(kBlockScales, scales_[0]);
      if (format_.has_strip_offsets()) offsets_[0] = store_half(kBlockOffsets, offsets_[0]);
      return;
    }
    if (format_.scheme == ScaleScheme::kE4m3) {
      for (int g = 0; g < groups_; ++g) {
        subs[g] = encode_e4m3(scales_[g] * reciprocal(row_scale_));
        scales_[g] = row_scale_ * decode_e4m3(subs[g]);
      }
    } else if (format_.scheme == ScaleScheme::kBytes) {
      store_factors(kBlockScales, scales_, -levels / 2, levels / 2 - 1, -levels / 2, subs);
    } else {
      const bool nibbles = format_.scheme == ScaleScheme::kNibblePairs;
      const int top = nibbles ? 15 : levels - 1;
      int sub_offsets[kMostGroups];
      const auto negate = [&] { std::for_each_n(offsets_, groups_, [](float& v) { v = -v; }); };
      store_factors(kBlockScales, scales_, 0, top, top, subs);
      negate();
      store_factors(kBlockOffsets, offsets_, 0, top, top, sub_offsets);
      negate();
      for (int g = 0; g < groups_; ++g) {
        if (nibbles) {
          subs[g] |= sub_offsets[g] << 4;
        } else {
          store_sub(kSubOffsets, g, sub_offsets[g]);
        }
      }
    }
    for (int g = 0; g < groups_; ++g) store_sub(kSubScales, g, subs[g]);
  }

  void encode(int g, const float* weights, int32_t* codes) const {
    const int count = format_.group_size;
    const float inverse = reciprocal(scales_[g]);
    const float offset = offsets_[g];
    if (format_.map == ValueMap::kLinear) {
      const int zero = format_.default_zero;
      const int low = format_.bits == 8 ? -127 : -zero;
      const int high = format_.bits == 8 ? 127 : (1 << format_.bits) - 1 - zero;
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        codes[i] = nearest((weights[i] - offset) * inverse, low, high) + zero;
      }
      return;
    }
    float least[2 * kernel::kStep];
    std::fill_n(least, count, FLT_MAX);
    std::fill_n(codes, count, 0);
    for (int code = 0; code < 16; ++code) {
      const float value = format_.values[code];
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        const float distance = std::abs(weights[i] * inverse - value);
        codes[i] += static_cast<int>(distance < least[i]) * (code - codes[i]);
        least[i] = std::min(least[i], distance);
      }
    }
  }

  const FormatInfo& format_;
  const PlainRowWriter& parts_;
  int groups_;
  int64_t row_groups_;
  float row_scale_;
  int64_t block_ = 0;
  bool fits_ = true;
  float scales_[kMostGroups] = {};
  float offsets_[kMostGroups] = {};
};

}  // namespace

float row_scale_for(const float* weights, int64_t count) {
  return count == 0 ? 0 : std::abs(extreme_of(weights, count)) / (kLargestE2m1 * kLargestE4m3);
}

bool quantize_blocks(const FormatInfo& format, const float* weights, int64_t k, float row_scale,
                     const PlainRowWriter& parts, int32_t* codes) {
  BlockQuantizer quantizer(format, parts, k, row_scale);
  const int64_t size = format.block->size;
  for (int64_t at = 0; at < k; at += size) quantizer.quantize(at / size, weights + at, codes + at);
  return quantizer.fits();
}

}  // namespace woq
