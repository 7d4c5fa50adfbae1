#include "weight/elements.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/registry.h"

namespace woq {
namespace {

template <typename T>
void copy_as(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
             int64_t count) {
  constexpr int64_t kSize = sizeof(T);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
  }
}

// The portable stages define the rounding to fp16 and bf16.
const kernel::DataStages& portable() { return *built_data_stages(Isa::kPortable); }

}  // namespace

float load_float(const ConstMatrix& m, int64_t row, int64_t col) {
  const std::byte* at = address_of(m, row, col);
  switch (m.dtype) {
    case DType::kFloat32:
      return load_unaligned<float>(at);
    case DType::kBFloat16: {
      const uint32_t bits = uint32_t{load_unaligned<uint16_t>(at)} << 16;
      return load_unaligned<float>(&bits);
    }
    case DType::kFloat16:
      return decode_fp16(load_unaligned<uint16_t>(at));
    case DType::kFloat64:
      return static_cast<float>(load_unaligned<double>(at));
    default:
      return static_cast<float>(load_integer(m, row, col));
  }
}

int64_t load_integer(const ConstMatrix& m, int64_t row, int64_t col) {
  const std::byte* at = address_of(m, row, col);
  switch (m.dtype) {
    case DType::kInt8:
      return load_unaligned<int8_t>(at);
    case DType::kUInt8:
      return load_unaligned<uint8_t>(at);
    case DType::kInt16:
      return load_unaligned<int16_t>(at);
    case DType::kInt32:
      return load_unaligned<int32_t>(at);
    default:
      return load_unaligned<int64_t>(at);
  }
}

void store_float(const Matrix& m, int64_t row, int64_t col, float value) {
  float padded[kernel::kPanel] = {value};
  portable().store({padded, 0}, nullptr, 1, 1, address_of(m, row, col), 0, m.dtype);
}

float decode_fp16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t wide = (magnitude << 13) + ((magnitude >= 0x7C00U ? 224U : 112U) << 23);
  const float value =
      magnitude < 0x400U ? static_cast<float>(magnitude) * 0x1p-24F : load_unaligned<float>(&wide);
  return bits != magnitude ? -value : value;
}

// Seven bits to the left, an E4M3 is the half of 2^-8 times its value. It has no infinity.
float decode_e4m3(uint8_t code) {
  if ((code & 0x7FU) == 0x7FU) return std::numeric_limits<float>::quiet_NaN();
  return 0x1p8F * decode_fp16((code & 0x80U) << 8 | (code & 0x7FU) << 7);
}

uint8_t encode_e4m3(float value) {
  const float magnitude = std::min(std::abs(value), kLargestE4m3);
  const auto bits = load_unaligned<uint32_t>(&magnitude);
  const uint32_t normal = (bits - (120U << 23) + 0x7FFFFU + (bits >> 20 & 1U)) >> 20;
  // The unit in the last place of 2^14 is the step between subnormals.
  const float shifted = magnitude + 0x1p14F;
  const uint32_t code = magnitude < 0x1p-6F ? load_unaligned<uint32_t>(&shifted) & 15U : normal;
  return static_cast<uint8_t>(code | (std::signbit(value) ? 0x80U : 0U));
}

float decode_e8m0(uint8_t code) {
  return code == 255 ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, code - 127);
}

void decode_values(const FormatInfo& format, const uint8_t* codes, int64_t count, float* out) {
  if (format.map == ValueMap::kLinear) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int8_t>(codes[i]);
    return;
  }
  static const std::array<float, 256> e4m3_values = [] {
    std::array<float, 256> values{};
    for (size_t code = 0; code < values.size(); ++code) values[code] = decode_e4m3(code);
    return values;
  }();
  const float* values = format.map == ValueMap::kTable ? format.values : e4m3_values.data();
  for (int64_t i = 0; i < count; ++i) out[i] = values[codes[i]];
}

void copy_elements(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                   int64_t count, int64_t size) {
  switch (size) {
    case 1:
      return copy_as<uint8_t>(from, from_stride, to, to_stride, count);
    case 2:
      return copy_as<uint16_t>(from, from_stride, to, to_stride, count);
    case 4:
      return copy_as<uint32_t>(from, from_stride, to, to_stride, count);
    default:
      return copy_as<uint64_t>(from, from_stride, to, to_stride, count);
  }
}

}  // namespace woq
