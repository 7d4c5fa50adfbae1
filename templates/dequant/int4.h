// int4 codes to operands. Each function gives operand i of a word: (code - 8) / unit + bias.
struct Codes : WholeWords<4> {
  static constexpr float kIntegerUnit = 1.0F;

  // Flipping a nibble's top bit makes it code - 8 in two's complement.
  static constexpr float kFp32Unit = 0x1p-28F;
  static WOQ_INLINE VF fp32(VU word, int i) {
    const VU nibbles = ((word ^ 0x88888888U) << (i % 2 == 0 ? 4 : 0)) & 0xF0F0F0F0U;
    return to_float(as<VI>(byte_to_top(nibbles, i / 2)));
  }

  static constexpr float kBf16Unit = 1.0F;
  static constexpr uint16_t kBf16Values[16] = {
      0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040, 0xC000, 0xBF80,  // -8 to -1
      0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0, 0x40E0,  // 0 to 7
  };
  static constexpr uint16_t kBf16Differences[32] = {
      0xC180, 0xC170, 0xC160, 0xC150, 0xC140, 0xC130, 0xC120, 0xC110,  // -16 to -9
      0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040, 0xC000, 0xBF80,  // -8 to -1
      0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0, 0x40E0,  // 0 to 7
      0x4100, 0x4110, 0x4120, 0x4130, 0x4140, 0x4150, 0x4160, 0x4170,  // 8 to 15
  };

  static constexpr int32_t kInt16Bias = 8;
  static constexpr int32_t kInt16Lowest = 0;
  static constexpr int32_t kInt16Highest = 15;
  static constexpr int32_t kInt16Reach = 0;
  static WOQ_INLINE VU int16(VU word, int i) {
    const VU shifted = as<VU>(as<VU16>(word) >> (8 * (i % 2) + 4 * (i / 2)));
    return i == 3 ? shifted : shifted & 0x000F000FU;
  }

  static constexpr int32_t kUint8Bias = 8;
  static WOQ_INLINE VU uint8(VU word, int i) { return (word >> (4 * i)) & 0x0F0F0F0FU; }
};
