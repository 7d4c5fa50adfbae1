// Checks the emulator's vector instructions against scalar references, on seeded random operands.
// Instructions are written as text, so that the encoding under test is the one that runs.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>

#include "scalar.h"

namespace {

struct Vector {
  std::array<uint8_t, 64> bytes{};

  template <typename T>
  T get(int lane) const {
    T value;
    std::memcpy(&value, &bytes[lane * sizeof(T)], sizeof(T));
    return value;
  }
  template <typename T>
  void set(int lane, T value) {
    std::memcpy(&bytes[lane * sizeof(T)], &value, sizeof(T));
  }
};

// Register 0 is the destination, and holds d before; 1 and 2 hold a and b; k1 holds kMask.
struct Operands {
  Vector d, a, b;
};
constexpr uint32_t kMask = 0x5a3c96e1;
bool selected(int lane) { return ((kMask >> lane) & 1) != 0; }

#define INSTRUCTION(text)                                               \
  Instruction {                                                         \
    text, [](const Operands& in) {                                      \
      Vector out = in.d;                                                \
      asm volatile(                                                     \
          "kmovd %3, %%k1; vmovups %0, %%zmm0; vmovups %1, %%zmm1;"     \
          "vmovups %2, %%zmm2;" text "; vmovups %%zmm0, %0; vzeroupper" \
          : "+m"(out)                                                   \
          : "m"(in.a), "m"(in.b), "r"(kMask)                            \
          : "xmm0", "xmm1", "xmm2");                                    \
      return out;                                                       \
    }                                                                   \
  }

struct Instruction {
  const char* text;
  Vector (*run)(const Operands&);
};

// Random bits reach NaNs, denormals and saturation. Where a result is a float that was computed,
// the operands are moderate floats instead, so that NaN payloads play no part.
enum class Data : uint8_t { kBits, kFloats, kTies };

Vector draw(std::mt19937& random, Data data) {
  constexpr uint32_t kEdges[] = {0, 0x80008000, 0x7fff7fff, 0xffffffff, 0x80808080, 0x7f800000};
  Vector vector;
  for (int i = 0; i < 16; ++i) {
    uint32_t bits = random() % 8 == 0 ? kEdges[random() % 6] : random();
    if (data != Data::kBits) bits = (bits & 0x87ff87ff) | 0x40004000;
    if (data == Data::kTies) bits &= random() % 2 == 0 ? 0xffff8000 : 0xfffff000;
    vector.set(i, bits);
  }
  return vector;
}

// The first `lanes` lanes of the result are reference(operands, lane), and the rest are zero.
template <typename T, typename Reference>
void check(const Instruction& instruction, int lanes, Data data, Reference reference) {
  std::mt19937 random(1);
  bool same = true;
  for (int trial = 0; trial < 100; ++trial) {
    const Operands in{draw(random, data), draw(random, data), draw(random, data)};
    Vector expected;
    for (int i = 0; i < lanes; ++i) expected.set(i, static_cast<T>(reference(in, i)));
    same = same && instruction.run(in).bytes == expected.bytes;
  }
  report(instruction.text, same);
}

template <typename A, typename B>
int64_t dot(const Operands& in, int lane, int count) {
  int64_t sum = 0;
  for (int j = lane * count; j < (lane + 1) * count; ++j) {
    sum += int64_t{in.a.get<A>(j)} * in.b.get<B>(j);
  }
  return sum;
}

void check_integer_products() {
  const auto words = [](const Operands& in, int i) { return dot<int16_t, int16_t>(in, i, 2); };
  const auto add_words = [&](const Operands& in, int i) {
    return in.d.get<int32_t>(i) + words(in, i);
  };
  const auto add_bytes = [](const Operands& in, int i) {
    return in.d.get<int32_t>(i) + dot<uint8_t, int8_t>(in, i, 4);
  };
  const auto bytes = [](const Operands& in, int i) {
    return std::clamp<int64_t>(dot<uint8_t, int8_t>(in, i, 2), INT16_MIN, INT16_MAX);
  };
  const auto fractions = [](const Operands& in, int i) {
    return (dot<int16_t, int16_t>(in, i, 1) + 0x4000) >> 15;
  };
  constexpr Data kBits = Data::kBits;
  check<uint32_t>(INSTRUCTION("vpdpwssd %%zmm2, %%zmm1, %%zmm0"), 16, kBits, add_words);
  check<uint32_t>(INSTRUCTION("%{evex%} vpdpwssd %%ymm2, %%ymm1, %%ymm0"), 8, kBits, add_words);
  check<uint32_t>(INSTRUCTION("%{vex%} vpdpwssd %%ymm2, %%ymm1, %%ymm0"), 8, kBits, add_words);
  check<uint32_t>(INSTRUCTION("%{vex%} vpdpwssd %2, %%ymm1, %%ymm0"), 8, kBits, add_words);
  check<uint32_t>(INSTRUCTION("vpdpbusd %%zmm2, %%zmm1, %%zmm0"), 16, kBits, add_bytes);
  check<uint32_t>(INSTRUCTION("%{evex%} vpdpbusd %%ymm2, %%ymm1, %%ymm0"), 8, kBits, add_bytes);
  check<uint32_t>(INSTRUCTION("%{vex%} vpdpbusd %%ymm2, %%ymm1, %%ymm0"), 8, kBits, add_bytes);
  check<uint32_t>(INSTRUCTION("%{vex%} vpdpbusd %2, %%ymm1, %%ymm0"), 8, kBits, add_bytes);
  check<uint32_t>(INSTRUCTION("vpmaddwd %%zmm2, %%zmm1, %%zmm0"), 16, kBits, words);
  check<uint32_t>(INSTRUCTION("vpmaddwd %%ymm2, %%ymm1, %%ymm0"), 8, kBits, words);
  check<uint16_t>(INSTRUCTION("vpmulhrsw %%zmm2, %%zmm1, %%zmm0"), 32, kBits, fractions);
  check<uint16_t>(INSTRUCTION("vpmulhrsw %%ymm2, %%ymm1, %%ymm0"), 16, kBits, fractions);
  check<int16_t>(INSTRUCTION("vpmaddubsw %%zmm2, %%zmm1, %%zmm0"), 32, kBits, bytes);
  check<int16_t>(INSTRUCTION("vpmaddubsw %%ymm2, %%ymm1, %%ymm0"), 16, kBits, bytes);
  check<uint32_t>(INSTRUCTION("vpdpwssd %2%{1to16%}, %%zmm1, %%zmm0"), 16, kBits,
                  [&](Operands in, int i) {
                    in.b.set(i, in.b.get<uint32_t>(0));
                    return add_words(in, i);
                  });
}

void check_permutations() {
  const auto bytes = [](const Operands& in, int i) {
    const int index = in.b.get<uint8_t>(i);
    return index >= 128 ? 0 : in.a.get<uint8_t>(i / 16 * 16 + index % 16);
  };
  check<uint8_t>(INSTRUCTION("vpshufb %%zmm2, %%zmm1, %%zmm0"), 64, Data::kBits, bytes);
  check<uint8_t>(INSTRUCTION("vpshufb %%ymm2, %%ymm1, %%ymm0"), 32, Data::kBits, bytes);
  check<uint16_t>(
      INSTRUCTION("vpermw %%zmm2, %%zmm1, %%zmm0"), 32, Data::kBits,
      [](const Operands& in, int i) { return in.b.get<uint16_t>(in.a.get<uint8_t>(2 * i) % 32); });
  check<uint32_t>(
      INSTRUCTION("vpermps %%zmm2, %%zmm1, %%zmm0"), 16, Data::kBits,
      [](const Operands& in, int i) { return in.b.get<uint32_t>(in.a.get<uint8_t>(4 * i) % 16); });
  check<uint32_t>(
      INSTRUCTION("vpermps %%ymm2, %%ymm1, %%ymm0"), 8, Data::kBits,
      [](const Operands& in, int i) { return in.b.get<uint32_t>(in.a.get<uint8_t>(4 * i) % 8); });
}

// To nearest even; denormals count as zero, and a NaN stays one.
uint16_t narrow_to_bf16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t high = bits >> 16;
  const uint32_t low = bits & 0xffff;
  if (magnitude > 0x7f800000) return high | 0x40;
  if (magnitude < 0x00800000) return high & 0x8000;
  return high + (low > 0x8000 || (low == 0x8000 && high % 2 == 1) ? 1 : 0);
}

void check_bf16() {
  const auto one = [](const Operands& in, int i) { return narrow_to_bf16(in.a.get<uint32_t>(i)); };
  for (const Data data : {Data::kBits, Data::kTies}) {
    check<uint16_t>(INSTRUCTION("vcvtneps2bf16 %%zmm1, %%ymm0"), 16, data, one);
    check<uint16_t>(INSTRUCTION("vcvtneps2bf16 %%zmm1, %%ymm0%{%%k1%}"), 16, data,
                    [&](const Operands& in, int i) {
                      return selected(i) ? one(in, i) : in.d.get<uint16_t>(i);
                    });
    check<uint16_t>(INSTRUCTION("vcvtne2ps2bf16 %%zmm2, %%zmm1, %%zmm0"), 32, data,
                    [](const Operands& in, int i) {
                      return narrow_to_bf16((i < 16 ? in.b : in.a).get<uint32_t>(i % 16));
                    });
  }
  const auto add_pair = [](const Operands& in, int i) {
    auto sum = in.d.get<float>(i);
    for (const int j : {2 * i + 1, 2 * i}) {  // the odd element goes first
      sum = std::fma(widen_bf16(in.a.get<uint16_t>(j)), widen_bf16(in.b.get<uint16_t>(j)), sum);
    }
    return sum;
  };
  check<float>(INSTRUCTION("vdpbf16ps %%zmm2, %%zmm1, %%zmm0"), 16, Data::kFloats, add_pair);
  check<float>(INSTRUCTION("vdpbf16ps %2%{1to16%}, %%zmm1, %%zmm0"), 16, Data::kFloats,
               [&](Operands in, int i) {
                 in.b.set(i, in.b.get<uint32_t>(0));
                 return add_pair(in, i);
               });
}

uint32_t widen_fp16(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const int exponent = (half >> 10) & 31;
  const uint32_t fraction = half & 1023;
  if (exponent == 31) return sign | 0x7f800000 | (fraction != 0 ? (fraction | 512) << 13 : 0);
  const auto significand = static_cast<float>(exponent == 0 ? fraction : fraction + 1024);
  return sign | bits_as<uint32_t>(std::ldexp(significand, std::max(exponent, 1) - 25));
}

uint16_t narrow_to_fp16(uint32_t bits) {
  const uint32_t sign = (bits >> 16) & 0x8000;
  const float magnitude = std::fabs(bits_as<float>(bits));
  if (std::isnan(magnitude)) return sign | 0x7e00 | ((bits >> 13) & 1023);
  if (magnitude >= 65520) return sign | 0x7c00;
  const int exponent = magnitude < 0x1p-14F ? -14 : std::ilogb(magnitude);
  const auto units = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + units);
}

void check_fp16() {
  const auto widen = [](const Operands& in, int i) { return widen_fp16(in.a.get<uint16_t>(i)); };
  const auto narrow = [](const Operands& in, int i) {
    return narrow_to_fp16(in.a.get<uint32_t>(i));
  };
  check<uint32_t>(INSTRUCTION("vcvtph2ps %%ymm1, %%zmm0"), 16, Data::kBits, widen);
  check<uint32_t>(INSTRUCTION("vcvtph2ps %%xmm1, %%ymm0"), 8, Data::kBits, widen);
  for (const Data data : {Data::kBits, Data::kTies}) {
    check<uint16_t>(INSTRUCTION("vcvtps2ph $8, %%zmm1, %%ymm0"), 16, data, narrow);
    check<uint16_t>(INSTRUCTION("vcvtps2ph $8, %%ymm1, %%xmm0"), 8, data, narrow);
  }
}

}  // namespace

int main() {
  check_integer_products();
  check_permutations();
  check_bf16();
  check_fp16();
  return failures == 0 ? 0 : 1;
}
