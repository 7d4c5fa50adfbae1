// int8 codes to operands. Each function gives operand i of a word: value / unit + bias.
struct Codes : WholeWords<8> {
  static constexpr float kIntegerUnit = 1.0F;

  // Moving a byte to the top of its lane is one instruction; extending its sign is two.
  static constexpr float kFp32Unit = 0x1p-24F;
  static WOQ_INLINE VF fp32(VU word, int i) { return to_float(as<VI>(byte_to_top(word, i))); }

  static constexpr float kBf16Unit = kFp32Unit;  // the upper halves of those

  static constexpr int32_t kInt16Bias = 0;
  static constexpr int32_t kInt16Lowest = -128;
  static constexpr int32_t kInt16Highest = 127;
  static constexpr int32_t kInt16Reach = 0;
  static WOQ_INLINE VU int16(VU word, int i) {
    return as<VU>(as<VI16>(as<VU16>(word) << (i == 0 ? 8 : 0)) >> 8);
  }

  static constexpr int32_t kUint8Bias = 128;
  static WOQ_INLINE VU uint8(VU word, int /*i*/) { return word ^ 0x80808080U; }
};
