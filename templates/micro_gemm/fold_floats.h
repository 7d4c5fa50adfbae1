// The fold of one group of 8-bit floats, for a vector of columns. A group may use little of their
// range, so its top is that of the codes that it has.
class GroupFold {
 public:
  WOQ_INLINE GroupFold(const GroupTile& groups, int64_t at) : scale_(load<VF>(groups.scales + at)) {
    if (kTakesOffsets && groups.offsets != nullptr) offset_ = load<VF>(groups.offsets + at);
  }

  // Divided by kUnitsInTop, so that it cannot overflow.
  template <typename Source>
  WOQ_INLINE VI top(Source& codes, int depth) const {
    VU8 most{};
    for (; depth > 0; depth -= kStep) {
      auto step = codes.template next_step<1>();
      WOQ_UNROLL
      for (int word = 0; word < kStep / Codes::kPerWord; ++word) {
        most = larger(most, as<VU8>(step.peek(word, 0) & 0x7F7F7F7FU));
      }
    }
    most = larger(most, as<VU8>(as<VU>(most) >> 16));
    most = larger(most, as<VU8>(as<VU>(most) >> 8));
    const VF value = Codes::fp32(as<VU>(most), 0) * (Codes::kFp32Unit / kUnitsInTop);
    return as<VI>(multiply_add(value, magnitude_of(scale_),
                               magnitude_of(offset_) * (1 / kUnitsInTop))) &
           0x7FFFFFFF;
  }

  // Adding kRounder leaves the nearest integer in the low half of a float's bits.
  template <typename InUnits>
  WOQ_INLINE void prepare(InUnits in_units) {
    scale_ = in_units(scale_) * Codes::kFp32Unit;
    offset_ = to_float(round_to_int(in_units(offset_))) + (kRounder + kFoldedOrigin);
  }

  WOQ_INLINE VU16 operator()(Codes::Word word, int i) const {
    const auto folded = [&](int k) {
      return as<VI>(multiply_add(Codes::fp32(word, k), scale_, offset_));
    };
    return as<VU16>(pair_of(folded(i), folded(i + 2)));
  }

 private:
  static constexpr float kRounder = 0x1.8p23F;

  VF scale_;
  VF offset_{};
};
