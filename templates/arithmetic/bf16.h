// bf16 arithmetic: two k to a lane. Products are exact, and are summed in fp32.
struct Arithmetic {
  using Value = uint16_t;
  using Vector = VF;
  static constexpr int kPerLane = 2;
  static constexpr bool kZerosInOperands = true;  // as in fp32

  // Pair i of a word has code i of each of its halves.
  static constexpr int32_t kOrderOf8BitCodes[8] = {0, 2, 1, 3, 4, 6, 5, 7};
  static constexpr int32_t kOrderOf4BitCodes[8] = {0, 4, 1, 5, 2, 6, 3, 7};

  template <typename Codes>
  static WOQ_INLINE Vector decode(VU word, int i) {
    if constexpr (Codes::kPerWord == 8) {
      return as<Vector>(look_up_halves(Codes::kBf16Values, word >> (4 * i)));
    } else {
      static_assert(Codes::kBf16Unit == Codes::kFp32Unit);
      return as<Vector>(exact_bf16_pairs(Codes::fp32(word, i), Codes::fp32(word, i + 2)));
    }
  }

  static WOQ_INLINE Vector broadcast(const std::byte* x) {
    return as<Vector>(splat(load<uint32_t>(x)));
  }

  static WOQ_INLINE Vector start(const std::byte* /*block*/) { return Vector{}; }

  static WOQ_INLINE Vector dot(Vector sum, Vector x, Vector w) {
    return dot_bf16(sum, as<VU>(x), as<VU>(w));
  }

  static WOQ_INLINE Vector finish(Vector sum) { return sum; }
};
