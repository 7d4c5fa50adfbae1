// E4M3 codes to operands. They span 18 bits, so there are no integer operands.
struct Codes : WholeWords<8> {
  // With a zero above its exponent, a code is the fp16 of its value over 256, subnormals too. Only
  // NaN, which is all ones, gets a one there.
  static constexpr float kFp32Unit = 256.0F;
  static WOQ_INLINE VF fp32(VU word, int i) {
    const VU16 halves = as<VU16>(as<VI16>(bytes_to_halves(word, i / 2)) >> 1) & 0xBF80;
    return fp16_to_float(as<VU>(halves | ((halves + 0x80) & 0x4000)), i % 2);
  }

  static constexpr float kBf16Unit = kFp32Unit;  // the upper halves of those
};
