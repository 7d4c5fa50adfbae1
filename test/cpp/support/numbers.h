// The element types, read and rounded from their definitions. Nothing here comes from the library.
#ifndef WOQ_TEST_SUPPORT_NUMBERS_H_
#define WOQ_TEST_SUPPORT_NUMBERS_H_

#include <woq/types.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace woq::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline int bytes_of(DType dtype) {
  constexpr int kSizes[] = {4, 2, 2, 8, 1, 1, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

inline const char* label(DType dtype) {
  constexpr const char* kNames[] = {"fp32",  "bf16",  "fp16",  "fp64", "int8",
                                    "uint8", "int16", "int32", "int64"};
  return kNames[static_cast<int>(dtype)];
}

inline const char* label(Precision precision) {
  constexpr const char* kNames[] = {"auto", "exact", "int16", "int8", "bf16"};
  return kNames[static_cast<int>(precision)];
}

inline constexpr Format kLayout1Formats[] = {Format::kInt8, Format::kInt4, Format::kMxfp4,
                                             Format::kNf4};
inline constexpr DType kActivationTypes[] = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};
inline constexpr Precision kPrecisions[] = {Precision::kAuto, Precision::kExact, Precision::kInt16,
                                            Precision::kInt8, Precision::kBf16};

template <typename T>
T read_as(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void write_as(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

// For -1022 <= exponent <= 1023.
inline double power_of_two(int exponent) {
  const uint64_t bits = static_cast<uint64_t>(exponent + 1023) << 52;
  return read_as<double>(&bits);
}

inline int exponent_of(double value) {
  return static_cast<int>((read_as<uint64_t>(&value) >> 52) & 2047) - 1023;
}

// To the nearest number with `digits` significant bits and exponents up to `top`; ties to even.
inline double round_to_digits(double value, int digits, int top) {
  if (!std::isfinite(value)) return value;
  if (exponent_of(value) > top) return std::copysign(kInf, value);
  // Adding this pushes the unwanted bits off the end of a double.
  const double pusher = power_of_two(std::max(exponent_of(value), 1 - top) + 53 - digits);
  const double rounded = (std::fabs(value) + pusher) - pusher;
  return std::copysign(exponent_of(rounded) > top ? kInf : rounded, value);
}

inline double round_to(DType dtype, double value) {
  if (dtype == DType::kFloat32) return round_to_digits(value, 24, 127);
  if (dtype == DType::kBFloat16) return round_to_digits(value, 8, 127);
  if (dtype == DType::kFloat16) return round_to_digits(value, 11, 15);
  return value;
}

inline double decode_fp16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double magnitude = (fraction + 1024) * power_of_two(exponent - 25);
  if (exponent == 0) magnitude = fraction * power_of_two(-24);
  if (exponent == 31) magnitude = fraction == 0 ? kInf : kNan;
  return bits >= 0x8000 ? -magnitude : magnitude;
}

// `value` is already an fp16 number.
inline uint16_t encode_fp16(double value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7E00 : 0x7C00);
  const int exponent = std::max(exponent_of(value), -14);
  const auto units = static_cast<int>(std::fabs(value) * power_of_two(10 - exponent));
  return sign | (((exponent + 14) << 10) + units);
}

inline double read_number(const void* address, DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return read_as<float>(address);
    case DType::kBFloat16: {
      const uint32_t bits = uint32_t{read_as<uint16_t>(address)} << 16;
      return read_as<float>(&bits);
    }
    case DType::kFloat16:
      return decode_fp16(read_as<uint16_t>(address));
    case DType::kFloat64:
      return read_as<double>(address);
    case DType::kInt8:
      return read_as<int8_t>(address);
    case DType::kUInt8:
      return read_as<uint8_t>(address);
    case DType::kInt16:
      return read_as<int16_t>(address);
    case DType::kInt32:
      return read_as<int32_t>(address);
    case DType::kInt64:
      return static_cast<double>(read_as<int64_t>(address));
  }
  return kNan;
}

// Floats are rounded; integers are cut to their low bytes.
inline void write_number(void* address, DType dtype, double value) {
  value = round_to(dtype, value);
  if (dtype == DType::kFloat64) {
    write_as(address, value);
  } else if (dtype == DType::kFloat32) {
    write_as(address, static_cast<float>(value));
  } else if (dtype == DType::kBFloat16) {
    const auto single = static_cast<float>(value);
    write_as<uint16_t>(address, read_as<uint32_t>(&single) >> 16);
  } else if (dtype == DType::kFloat16) {
    write_as(address, encode_fp16(value));
  } else if (bytes_of(dtype) == 1) {
    write_as(address, static_cast<uint8_t>(static_cast<int64_t>(value)));
  } else {
    const auto whole = static_cast<int64_t>(value);
    std::memcpy(address, &whole, bytes_of(dtype));
  }
}

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_NUMBERS_H_
