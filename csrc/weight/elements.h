// Single elements of strided matrices, of any type and alignment.
#ifndef WOQ_WEIGHT_ELEMENTS_H_
#define WOQ_WEIGHT_ELEMENTS_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/format.h"
#include "base/names.h"

namespace woq {

constexpr bool is_known(DType dtype) { return dtype >= DType::kFloat32 && dtype <= DType::kInt64; }
constexpr bool is_float(DType dtype) {
  return dtype >= DType::kFloat32 && dtype <= DType::kFloat64;
}

constexpr int64_t size_of(DType dtype) {
  constexpr int8_t kSizes[] = {4, 2, 2, 8, 1, 1, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

template <typename T>
T load_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

inline const std::byte* address_of(const ConstMatrix& m, int64_t row, int64_t col) {
  return static_cast<const std::byte*>(m.data) +
         (row * m.row_stride + col * m.col_stride) * size_of(m.dtype);
}

inline std::byte* address_of(const Matrix& m, int64_t row, int64_t col) {
  return static_cast<std::byte*>(m.data) +
         (row * m.row_stride + col * m.col_stride) * size_of(m.dtype);
}

float load_float(const ConstMatrix& m, int64_t row, int64_t col);
int64_t load_integer(const ConstMatrix& m, int64_t row, int64_t col);  // of an integer type

// Rounds to the nearest fp32, bf16 or fp16.
void store_float(const Matrix& m, int64_t row, int64_t col, float value);

float decode_fp16(uint16_t bits);
float decode_e8m0(uint8_t code);
float decode_e4m3(uint8_t code);

// The code nearest to a finite value, ties to even.
inline constexpr float kLargestE4m3 = 448;
uint8_t encode_e4m3(float value);

// value(code), with no zero point taken off.
void decode_values(const FormatInfo& format, const uint8_t* codes, int64_t count, float* out);

// Copies `count` elements of `size` bytes. The strides count elements.
void copy_elements(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                   int64_t count, int64_t size);

}  // namespace woq

#endif  // WOQ_WEIGHT_ELEMENTS_H_
