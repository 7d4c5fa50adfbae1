#include "weight/quantize_group.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "weight/elements.h"

namespace woq {
namespace {

// Four lanes are native to every 64-bit CPU, and a fixed width gives the same sums on all of them.
constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <typename To, typename From>
To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

Floats load(const float* values) {
  Floats vector;
  std::memcpy(&vector, values, sizeof(vector));
  return vector;
}

void store(int32_t* codes, Ints vector) { std::memcpy(codes, &vector, sizeof(vector)); }
Floats splat(float value) { return Floats{value, value, value, value}; }
Floats min(Floats a, Floats b) { return a < b ? a : b; }
Floats max(Floats a, Floats b) { return a > b ? a : b; }

// The smallest and the largest of a group and 0.
struct Range {
  float low;
  float high;

  float magnitude() const { return std::max(-low, high); }
};

Range range_of(const float* weights, int64_t count) {
  Floats low = {};
  Floats high = {};
  for (int64_t i = 0; i < count; i += 2L * kLanes) {
    const Floats a = load(weights + i);
    const Floats b = load(weights + i + kLanes);
    low = min(low, min(a, b));
    high = max(high, max(a, b));
  }
  return {std::min({low[0], low[1], low[2], low[3]}),
          std::max({high[0], high[1], high[2], high[3]})};
}

float reciprocal(float scale) { return scale == 0 ? 0 : 1 / scale; }

// The integers from `low` to `high`, times a scale.
class Grid {
 public:
  Grid(float scale, int low, int high) : inverse_(splat(reciprocal(scale))) {
    // Near the top of fp32, leave out the steps that would dequantize to infinity.
    const int limit = std::abs(scale) > FLT_MAX / 256
                          ? static_cast<int>(FLT_MAX / static_cast<double>(std::abs(scale)))
                          : 256;
    low_ = splat(static_cast<float>(std::max(low, -limit)));
    high_ = splat(static_cast<float>(std::min(high, limit)));
  }

  void encode(const float* weights, int64_t count, int zero, int32_t* codes) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(codes + i, __builtin_convertvector(nearest(load(weights + i) * inverse_), Ints) + zero);
    }
  }

  // In units of the scale, where it cannot overflow.
  float squared_error(const float* weights, int64_t count) const {
    std::array<Floats, 4> sums = {};
    for (int64_t i = 0; i < count; i += GroupQuantizer::kPadding) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < 4; ++j) {
        const Floats steps = load(weights + i + j * kLanes) * inverse_;
        const Floats error = steps - nearest(steps);
        sums[j] += error * error;
      }
    }
    const Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }

 private:
  Floats nearest(Floats steps) const {
    constexpr float kRounder = 0x1.8p23F;  // floats of this size have no fraction
    return (min(max(steps, low_), high_) + kRounder) - kRounder;
  }

  Floats inverse_;
  Floats low_ = {};
  Floats high_ = {};
};

// The width of one of `steps` steps over a range, and how many of them lie below 0.
float step_of(Range range, float steps) { return range.high / steps - range.low / steps; }

int steps_below_zero(Range range, float step, int steps) {
  return std::min(steps, static_cast<int>(0.5F - range.low * reciprocal(step)));
}

template <int kThresholds>
Ints count_below(const std::array<float, 15>& thresholds, Floats values) {
  Ints count = {};
#pragma GCC unroll 15
  for (int i = 0; i < kThresholds; ++i) count -= values > thresholds[i];  // true is -1
  return count;
}

}  // namespace

GroupQuantizer::GroupQuantizer(const FormatInfo& format, bool symmetric, bool bf16_scales)
    : format_(format), symmetric_(symmetric), bf16_scales_(bf16_scales) {
  const float* values = format.values;
  for (size_t i = 0; i < thresholds_.size(); ++i) {
    const float middle = (values[i] + values[i + 1]) / 2;
    thresholds_[i] = i % 2 == 0 ? middle : std::nextafter(middle, -FLT_MAX);  // ties go to even
  }
}

GroupResult GroupQuantizer::operator()(const float* weights, int64_t count, int32_t* codes) const {
  if (format_.map == ValueMap::kLinear) {
    return format_.bits == 8 ? to_int8(weights, count, codes) : to_narrow(weights, count, codes);
  }
  if (format_.map == ValueMap::kE4m3) return to_e4m3(weights, count, codes);
  return format_.e8m0_scales ? to_mxfp4(weights, count, codes) : to_nf4(weights, count, codes);
}

// bf16 has fp32's range, and its 8 bits cost nothing since the codes are chosen afterwards.
float GroupQuantizer::storable(float scale, bool outward) const {
  if (scale == 0) return 0;
  auto bits = reinterpret<uint32_t>(std::max(std::abs(scale), FLT_MIN));  // a finite reciprocal
  if (bf16_scales_) {
    constexpr uint32_t kLargest = 0x7f7f0000;
    bits = std::min((bits + (outward ? 0xffff : 0x8000)) & 0xffff0000, kLargest);
  }
  return std::copysign(reinterpret<float>(bits), scale);
}

GroupResult GroupQuantizer::to_int8(const float* weights, int64_t count, int32_t* codes) const {
  const Range range = range_of(weights, count);
  const float scale = storable(symmetric_ ? range.magnitude() / 127 : step_of(range, 255), true);
  const int zero = symmetric_ ? 0 : steps_below_zero(range, scale, 255) - 128;
  Grid(scale, symmetric_ ? -127 : -128 - zero, 127 - zero).encode(weights, count, zero, codes);
  return {scale, zero};
}

GroupResult GroupQuantizer::to_e4m3(const float* weights, int64_t count, int32_t* codes) const {
  const float scale = storable(range_of(weights, count).magnitude() / kLargestE4m3);
  const float inverse = reciprocal(scale);
  for (int64_t i = 0; i < count; ++i) codes[i] = encode_e4m3(weights[i] * inverse);
  return {scale, 0};
}

GroupResult GroupQuantizer::to_narrow(const float* weights, int64_t count, int32_t* codes) const {
  const int middle = format_.default_zero;
  const int top = 2 * middle - 1;
  const Range range = range_of(weights, count);
  // int4's symmetric grid runs from -8 to 7: the scale's sign turns its long side to the extreme.
  const float extreme = -range.low >= range.high ? range.low : range.high;
  const float plain =
      symmetric_ ? extreme / static_cast<float>(-middle) : step_of(range, static_cast<float>(top));
  const int zero = symmetric_ ? middle : steps_below_zero(range, storable(plain), top);

  // A smaller scale clips the largest weights and rounds the others more finely. Plain rounding is
  // among the candidates, so the squared error is never above its.
  float best_scale = 0;
  float best_ratio = 1;
  double best_error = DBL_MAX;
  const auto consider = [&](float ratio) {
    const float scale = storable(plain * ratio);
    const double error = static_cast<double>(scale) * scale *
                         Grid(scale, -zero, top - zero).squared_error(weights, count);
    if (error < best_error) {
      best_scale = scale;
      best_ratio = ratio;
      best_error = error;
    }
  };
  for (const float ratio : {1.0F, 1.06F, 0.94F, 0.88F, 0.82F, 0.76F, 0.70F}) consider(ratio);
  for (const float ratio : {best_ratio - 0.03F, best_ratio + 0.03F}) consider(ratio);

  Grid(best_scale, -zero, top - zero).encode(weights, count, zero, codes);
  return {best_scale, zero};
}

// OCP Microscaling 1.0, section 6.3: the scale is the largest power of two in the group's largest
// magnitude, over E2M1's largest power of two, which is 4. Elements saturate at 6.
GroupResult GroupQuantizer::to_mxfp4(const float* weights, int64_t count, int32_t* codes) const {
  const float magnitude = std::abs(range_of(weights, count).magnitude());
  const int32_t e8m0 = std::max((reinterpret<int32_t>(magnitude) >> 23) - 2, 0);
  const auto inverse = reinterpret<float>((254 - e8m0) << 23);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load(weights + i) * inverse;
    const Ints sign = (values < 0.0F) & 8;
    store(codes + i, count_below<7>(thresholds_, max(values, -values)) | sign);
  }
  return {static_cast<float>(e8m0), 0};
}

GroupResult GroupQuantizer::to_nf4(const float* weights, int64_t count, int32_t* codes) const {
  const float scale = storable(range_of(weights, count).magnitude());
  const float inverse = reciprocal(scale);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(codes + i, count_below<15>(thresholds_, load(weights + i) * inverse));
  }
  return {scale, 0};
}

}  // namespace woq
