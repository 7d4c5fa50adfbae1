// fp32 arithmetic: one k to a lane.
struct Arithmetic {
  using Value = float;  // of converted x
  using Vector = VF;    // of operands and of accumulators
  static constexpr int kPerLane = 1;
  // An integer sum can take zero points off afterwards. A rounded one would cancel.
  static constexpr bool kZerosInOperands = true;

  template <typename Codes>
  static WOQ_INLINE Vector decode(typename Codes::Word word, int i) {
    return Codes::fp32(word, i);
  }

  static WOQ_INLINE Vector broadcast(const std::byte* x) { return splat(load<float>(x)); }
  static WOQ_INLINE Vector start(const std::byte* /*block*/) { return Vector{}; }
  static WOQ_INLINE Vector dot(Vector sum, Vector x, Vector w) { return multiply_add(x, w, sum); }
  static WOQ_INLINE Vector finish(Vector sum) { return sum; }
};
