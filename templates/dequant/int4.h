// int4 codes to operands. Each function gives operand i of a word: (code - 8) / unit + bias.
struct Codes {
  static constexpr int kPerWord = 8;
  static constexpr float kIntegerUnit = 1.0F;

  // Flipping a nibble's top bit makes it code - 8 in two's complement.
  static constexpr float kFp32Unit = 0x1p-28F;
  static WOQ_INLINE VF fp32(VU word, int i) {
    const VU nibbles = ((word ^ 0x88888888U) << (i % 2 == 0 ? 4 : 0)) & 0xF0F0F0F0U;
    return to_float(as<VI>(byte_to_top(nibbles, i / 2)));
  }

  static constexpr int32_t kInt16Bias = 8;
  static WOQ_INLINE VU int16(VU word, int i) {
    const VU shifted = as<VU>(as<VU16>(word) >> (8 * (i % 2) + 4 * (i / 2)));
    return i == 3 ? shifted : shifted & 0x000F000FU;
  }

  static constexpr int32_t kUint8Bias = 8;
  static WOQ_INLINE VU uint8(VU word, int i) { return (word >> (4 * i)) & 0x0F0F0F0FU; }
};
