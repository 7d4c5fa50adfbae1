#include "support/formats.h"

namespace woq::test {
namespace {

constexpr FormatFacts kFacts[kFormatCount] = {
    {"int8", 8, 0, true, 0},
    {"int4", 4, 8, true, 0},
    {"mxfp4", 4, 0, false, 32},
    {"nf4", 4, 0, false, 0},
    {"q4_0", 4, 8, false, 32, 32, 18, 0},
    {"q4_1", 4, 0, false, 32, 32, 20, 0, 2},
    {"q5_0", 5, 16, false, 32, 32, 22, 0},
    {"q5_1", 5, 0, false, 32, 32, 24, 0, 2},
    {"q8_0", 8, 0, false, 32, 32, 34, 0},
    {"q2_k", 2, 0, false, 16, 256, 84, 80, 82, 4},
    {"q3_k", 3, 4, false, 16, 256, 110, 108, -1, 6},
    {"q4_k", 4, 0, false, 32, 256, 144, 0, 2, 6},
    {"q5_k", 5, 0, false, 32, 256, 176, 0, 2, 6},
    {"q6_k", 6, 32, false, 16, 256, 210, 208, -1, 8},
    {"iq4_nl", 4, 0, false, 32, 32, 18, 0},
    {"iq4_xs", 4, 0, false, 32, 256, 136, 0, -1, 6},
    {"fp8", 8, 0, false, 0},
    {"nvfp4", 4, 0, false, 16, 64, 36},
    {"int2", 2, 2, true, 0},
    {"int3", 3, 4, true, 0},
};

// OCP Microscaling Formats 1.0: a sign, two bits of exponent and one of fraction.
constexpr double kE2m1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// Dettmers et al., QLoRA (2023), appendix E.
constexpr double kNf4[16] = {-1.0,
                             -0.6961928009986877,
                             -0.5250730514526367,
                             -0.39491748809814453,
                             -0.28444138169288635,
                             -0.18477343022823334,
                             -0.09105003625154495,
                             0.0,
                             0.07958029955625534,
                             0.16093020141124725,
                             0.24611230194568634,
                             0.33791524171829224,
                             0.44070982933044434,
                             0.5626170039176941,
                             0.7229568362236023,
                             1.0};

constexpr double kIq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};

// OCP 8-bit Floating Point 1.0: a sign, four bits of exponent with bias 7, and three of fraction.
double e4m3(int code) {
  const int exponent = code >> 3 & 15;
  const int fraction = code & 7;
  if (exponent == 15 && fraction == 7) return kNan;
  const double magnitude =
      exponent == 0 ? fraction * 0x1p-9 : (8 + fraction) * power_of_two(exponent - 10);
  return code >= 128 ? -magnitude : magnitude;
}

// The bytes of a row from some place on.
struct Bytes {
  int at(int64_t index) const { return static_cast<int>(codes.get(n, first + index)) & 255; }
  int signed_at(int64_t index) const { return (at(index) ^ 128) - 128; }
  // Field `which` of a byte that is cut into fields of `width` bits.
  int field(int64_t index, int width, int64_t which) const {
    return at(index) >> (width * which) & ((1 << width) - 1);
  }
  double half(int index) const { return decode_fp16(at(index) | at(index + 1) << 8); }

  const Tensor& codes;
  int64_t n;
  int64_t first;
};

Bytes block_of(const FormatFacts& facts, const Tensor& codes, int64_t n, int64_t k) {
  return {codes, n, k / facts.block_size * facts.block_bytes};
}

double block_value(Format format, const Bytes& b, int j) {
  const auto nibble = [&](int first, int run) {
    return b.field(first + j / (2 * run) * run + j % run, 4, j / run % 2);
  };
  const auto crumb = [&](int first) {
    return b.field(first + j / 128 * 32 + j % 32, 2, j / 32 % 4);
  };
  switch (format) {
    case Format::kQ4_0:
      return nibble(2, 16);
    case Format::kQ4_1:
      return nibble(4, 16);
    case Format::kQ5_0:
      return nibble(6, 16) + 16 * b.field(2 + j / 8, 1, j % 8);
    case Format::kQ5_1:
      return nibble(8, 16) + 16 * b.field(4 + j / 8, 1, j % 8);
    case Format::kQ8_0:
      return b.signed_at(2 + j);
    case Format::kQ2_K:
      return crumb(16);
    case Format::kQ3_K:
      return crumb(32) + 4 * b.field(j % 32, 1, j / 32);
    case Format::kQ4_K:
      return nibble(16, 32);
    case Format::kQ5_K:
      return nibble(48, 32) + 16 * b.field(16 + j % 32, 1, j / 32);
    case Format::kQ6_K:
      return nibble(0, 64) + 16 * crumb(128);
    case Format::kIq4_Nl:
      return kIq4[nibble(2, 16)];
    case Format::kIq4_Xs:
      return kIq4[nibble(8, 16)];
    default:
      return kE2m1[nibble(4, 8)];
  }
}

// The sub-scale and the sub-offset of group g of a block.
BlockGroup sub_parts(Format format, const Bytes& b, int g) {
  const auto pair = [](int scale, int offset) { return BlockGroup{1.0 * scale, 1.0 * offset}; };
  switch (format) {
    case Format::kQ2_K:
      return pair(b.field(g, 4, 0), -b.field(g, 4, 1));
    case Format::kQ3_K:
      return pair(b.field(96 + g % 8, 4, g / 8) + 16 * b.field(104 + g % 4, 2, g / 4) - 32, 0);
    case Format::kQ4_K:
    case Format::kQ5_K:
      if (g < 4) return pair(b.field(4 + g, 6, 0), -b.field(8 + g, 6, 0));
      return pair(b.field(8 + g, 4, 0) + 16 * b.field(g, 2, 3),
                  -b.field(8 + g, 4, 1) - 16 * b.field(4 + g, 2, 3));
    case Format::kQ6_K:
      return pair(b.signed_at(192 + g), 0);
    case Format::kIq4_Xs:
      return pair(b.field(4 + g / 2, 4, g % 2) + 16 * b.field(2 + g / 4, 2, g % 4) - 32, 0);
    case Format::kNvfp4:
      return {e4m3(b.at(g)), 0};
    default:
      return {1, 1};
  }
}

}  // namespace

const FormatFacts& facts_of(Format format) { return kFacts[static_cast<int>(format)]; }

double code_value(Format format, const Tensor& codes, int64_t n, int64_t k) {
  if (format == Format::kInt8) return codes.get(n, k);
  const FormatFacts& facts = facts_of(format);
  if (facts.block_size != 0) {
    return block_value(format, block_of(facts, codes, n, k),
                       static_cast<int>(k % facts.block_size));
  }
  const Bytes bytes{codes, n, k * facts.bits / 8};
  const int64_t shift = k * facts.bits % 8;
  const int window = bytes.at(0) | (shift + facts.bits > 8 ? bytes.at(1) << 8 : 0);
  const int code = window >> shift & ((1 << facts.bits) - 1);
  if (format == Format::kFp8) return e4m3(code);
  if (format == Format::kMxfp4) return kE2m1[code];
  return format == Format::kNf4 ? kNf4[code] : code;
}

BlockGroup block_group(Format format, const Tensor& codes, int64_t n, int64_t k) {
  const FormatFacts& facts = facts_of(format);
  const Bytes block = block_of(facts, codes, n, k);
  const BlockGroup sub =
      sub_parts(format, block, static_cast<int>(k % facts.block_size / facts.group_size));
  return {facts.scale_at < 0 ? sub.scale : sub.scale * block.half(facts.scale_at),
          facts.offset_at < 0 ? 0 : sub.offset * block.half(facts.offset_at)};
}

}  // namespace woq::test
