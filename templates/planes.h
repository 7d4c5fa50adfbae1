// How the bit planes of codes lie in a panel: see csrc/weight/layout.h. A kernel walks down a panel
// in steps of kStep values, and takes from each the `Word`s of a vector of columns.

// A word of 32 bits holds consecutive codes.
template <int kWidth>
struct WholeWords {
  using Word = VU;
  static constexpr int kBits = kWidth;
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kStepsInUnit = 1;

  static WOQ_INLINE Word load_word(const std::byte* unit, int64_t line_bytes, int /*step*/,
                                   int word) {
    return load<VU>(unit + word * line_bytes);
  }

  static WOQ_INLINE void prefetch_word(const std::byte* unit, int64_t line_bytes, int /*step*/,
                                       int word, int64_t ahead) {
    prefetch_to_l2(unit + word * line_bytes, ahead);
  }

  // A word that starts with code i of the unit.
  static WOQ_INLINE Word load_code(const std::byte* unit, int64_t line_bytes, int i) {
    return load_word(unit, line_bytes, 0, i / kPerWord) >> (i % kPerWord * kBits);
  }
};

// Units of 32 codes: the lines of the low bits, then those of the high bits, if there are any.
template <int kLowBits, int kHighBits>
struct PlaneUnits {
  struct Word {
    VU quads[2];  // a byte for each code: the four at even k, and the four at odd k
  };
  static constexpr int kBits = kLowBits + kHighBits;
  static constexpr int kPerWord = 8;
  static constexpr int kStepsInUnit = 2;

  // One plane's bits of a quad of a step, from bit kTo of each byte.
  template <int kWidth, int kTo>
  static WOQ_INLINE VU bits_of(const std::byte* plane, int64_t line_bytes, int step, int quad) {
    const int from = quad * kWidth % 8;
    VU line = load<VU>(plane + (step * (kWidth / 2) + quad * kWidth / 8) * line_bytes);
    if constexpr (kWidth == 1) line >>= splat(static_cast<uint32_t>(4 * step));
    return (from < kTo ? line << (kTo - from) : line >> (from - kTo)) &
           (((1U << kWidth) - 1) << kTo) * 0x01010101U;
  }

  static WOQ_INLINE VU quad_of(const std::byte* unit, int64_t line_bytes, int step, int quad) {
    const VU low = bits_of<kLowBits, 0>(unit, line_bytes, step, quad);
    if constexpr (kHighBits == 0) {
      return low;
    } else {
      return low |
             bits_of<kHighBits, kLowBits>(unit + kLowBits * line_bytes, line_bytes, step, quad);
    }
  }

  static WOQ_INLINE Word load_word(const std::byte* unit, int64_t line_bytes, int step, int word) {
    return {
        {quad_of(unit, line_bytes, step, 2 * word), quad_of(unit, line_bytes, step, 2 * word + 1)}};
  }

  // Each step asks for half of the unit's lines.
  static WOQ_INLINE void prefetch_word(const std::byte* unit, int64_t line_bytes, int step,
                                       int word, int64_t ahead) {
    WOQ_UNROLL
    for (int line = word; line < (kBits + 1) / 2; line += 2) {
      prefetch_to_l2(unit + (step * (kBits / 2) + line) * line_bytes, ahead);
    }
  }

  static WOQ_INLINE Word load_code(const std::byte* unit, int64_t line_bytes, int i) {
    const VU quad = quad_of(unit, line_bytes, i / kStep, i % kStep / 8 * 2 + i % 2);
    return {{quad >> (i % 8 / 2 * 8), VU{}}};
  }
};

// Where a step starts: in which unit, and as which of its steps.
template <typename Planes>
struct StepCursor {
  static constexpr int kUnit = kStep * Planes::kStepsInUnit;
  static constexpr int kUnitLines = kUnit * Planes::kBits / 32;

  const std::byte* unit;
  int step;

  WOQ_INLINE StepCursor(const std::byte* panel, int64_t line_bytes, unsigned k)
      : unit(panel + k / kUnit * kUnitLines * line_bytes),
        step(static_cast<int>(k % kUnit / kStep)) {}

  WOQ_INLINE void advance(int64_t line_bytes) {
    if constexpr (Planes::kStepsInUnit == 1) {
      unit += kUnitLines * line_bytes;
    } else {
      unit += step * (kUnitLines * line_bytes);
      step ^= 1;
    }
  }
};
