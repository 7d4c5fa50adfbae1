#include "weight/elements.h"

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

// The portable stages define the conversions of fp16 and bf16.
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
    case DType::kFloat16: {
      std::byte halves[2 * kernel::kStep] = {at[0], at[1]};
      float values[kernel::kStep];
      portable().widen(halves, m.dtype, kernel::kStep, values);
      return values[0];
    }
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

float decode_e8m0(uint8_t code) {
  return code == 255 ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, code - 127);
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
