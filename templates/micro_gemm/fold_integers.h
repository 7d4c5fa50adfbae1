// The fold of one group of codes that have int16 operands u, for a vector of columns:
// weight / unit = u * step + base, in 16 bits.
class GroupFold {
 public:
  WOQ_INLINE GroupFold(const GroupTile& groups, int64_t at) : scale_(load<VF>(groups.scales + at)) {
    if (kTakesZeros && groups.zeros != nullptr) zero_ += load<VF>(groups.zeros + at);
    if (kTakesOffsets && groups.offsets != nullptr) offset_ = load<VF>(groups.offsets + at);
  }

  // Divided by kUnitsInTop, so that it cannot overflow.
  template <typename Source>
  WOQ_INLINE VI top(Source& /*codes*/, int /*depth*/) const {
    const VF step = scale_ * (Codes::kIntegerUnit / kUnitsInTop);
    const VF base = offset_ * (1 / kUnitsInTop);
    const auto at = [&](VF u) {
      VF value = multiply_add(u - zero_, step, base);
      // With the use of -128, bytes that have one scale fold to themselves.
      if constexpr (kSignedBytes) value = value < 0 ? value * (kUnitsInTop / 128) : value;
      return as<VI>(value) & 0x7FFFFFFF;
    };
    return larger(at(lowest()), at(highest()));
  }

  template <typename InUnits>
  WOQ_INLINE void prepare(InUnits in_units) {
    constexpr float kStepInOne = 1 << (15 - kShift);
    const VF scale = in_units(scale_) * Codes::kIntegerUnit;
    const VI step = round_to_int(scale * kStepInOne);
    // At a code that is the zero point, the base cancels the rounded product, ties included.
    const VF nearest = smaller(larger(zero_, lowest()), highest());
    const VF product = multiply_add(nearest * (1 / kStepInOne), to_float(step), splat(0x1p-9F));
    const VI base = round_to_int(multiply_add(nearest - zero_, scale, in_units(offset_)) - product);
    steps_ = pair_of(step, step);
    bases_ = as<VU16>(pair_of(base, base));
  }

  WOQ_INLINE VU16 operator()(Codes::Word word, int i) const {
    const VU u = as<VU>(as<VU16>(Codes::int16(word, i)) << kShift);
    return as<VU16>(multiply_fractions(u, steps_)) + (bases_ + kFoldedOrigin);
  }

 private:
  // u is moved up by this many bits, and multiplied by a step that has 15 less this of fraction.
  static constexpr int kShift = __builtin_clz(Codes::kInt16Highest) - 17;

  static WOQ_INLINE VF lowest() { return splat(float{Codes::kInt16Lowest}); }
  static WOQ_INLINE VF highest() { return splat(float{Codes::kInt16Highest}); }

  VF scale_;
  VF zero_ = splat(float{Codes::kInt16Bias});
  VF offset_{};
  VU steps_{};
  VU16 bases_{};
};
