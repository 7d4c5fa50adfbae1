// bf16 arithmetic: two k to a lane. Products are exact, and are summed in fp32.
struct Arithmetic {
  using Value = uint16_t;
  using Vector = VF;
  static constexpr int kPerLane = 2;
  static constexpr bool kZerosInOperands = true;  // as in fp32

  // Pair i of a word has code i of each of its halves.
  static constexpr int32_t kOrderOf8BitCodes[8] = {0, 2, 1, 3, 4, 6, 5, 7};
  static constexpr int32_t kOrderOf4BitCodes[8] = {0, 4, 1, 5, 2, 6, 3, 7};

  // Of values that bf16 holds.
  static WOQ_INLINE VU exact_pairs(VF first, VF second) {
    return upper_halves(as<VU>(first), as<VU>(second));
  }

  // The nearest bf16 to finite values, in half the operations of vcvtne2ps2bf16 and an interleave.
  // Ties go away from zero in the first and toward it in the second, so sums have no bias.
  static WOQ_INLINE VU rounded_pairs(VF first, VF second) {
    return upper_halves(as<VU>(first) + 0x8000U, as<VU>(second) + 0x7FFFU);
  }

  template <typename Codes>
  static WOQ_INLINE Vector decode(typename Codes::Word word, int i) {
    if constexpr (Codes::kBits == 4) {
      return as<Vector>(look_up_nibbles(Codes::kBf16Values, word, i));
    } else {
      static_assert(Codes::kBf16Unit == Codes::kFp32Unit);
      return as<Vector>(
          exact_pairs(Codes::fp32(word, i), Codes::fp32(word, i + Codes::kPerWord / 2)));
    }
  }

  static WOQ_INLINE Vector broadcast(const std::byte* x) {
    return as<Vector>(splat(load<uint32_t>(x)));
  }

  static WOQ_INLINE Vector start(const std::byte* /*strip*/) { return Vector{}; }

  static WOQ_INLINE Vector dot(Vector sum, Vector x, Vector w) {
    return dot_bf16(sum, as<VU>(x), as<VU>(w));
  }

  static WOQ_INLINE Vector finish(Vector sum) { return sum; }
};
