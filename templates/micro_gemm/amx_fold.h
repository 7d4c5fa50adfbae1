// Folding a scale into bf16 could overflow, or make a subnormal that the multiplier takes for zero,
// though the product with x is an ordinary number. A panel with such a scale is left unfolded. Each
// panel is judged alone, so the result does not depend on how the columns are shared out.

constexpr int32_t kSmallestFolded = (127 - 32) << 23;
constexpr int32_t kLargestFolded = (127 + 32) << 23;

WOQ_INLINE VI out_of_range(VI bits) {
  const VI magnitude = bits & 0x7FFFFFFF;
  return ((magnitude > 0) & (magnitude < kSmallestFolded)) | (magnitude > kLargestFolded);
}

// Powers of two are folded by ShiftedOperands, which takes nothing else, and no offsets.
template <bool kPowersOfTwo>
bool can_fold(const Product& p, int panel) {
  const GroupTile& groups = p.b.groups;
  const bool has_offsets = kTakesOffsets && groups.offsets != nullptr;
  if (kPowersOfTwo && has_offsets) return false;
  VI unfit{};
  for (int k = 0; k < p.depth; k += parameter_span(p)) {
    const int64_t at = parameters_at(p, panel, k);
    const VI scale = load<VI>(groups.scales + at);
    unfit |= out_of_range(scale);
    if constexpr (kPowersOfTwo) unfit |= (scale <= 0) | ((scale & 0x7FFFFF) != 0);
    if (has_offsets) unfit |= out_of_range(load<VI>(groups.offsets + at));
  }
  return sum_lanes(unfit) == 0;
}

inline Product panels_of(Product p, int first, int end) {
  const int64_t at = group_index(p.b.groups, first, 0);
  p.b.codes += 4 * (first * p.b.panel_stride);
  p.b.groups.scales += at;
  if (p.b.groups.zeros != nullptr) p.b.groups.zeros += at;
  if (p.b.groups.offsets != nullptr) p.b.groups.offsets += at;
  p.c.values += first * kPanel;
  p.panels = end - first;
  return p;
}

template <bool kPowersOfTwo>
WOQ_INLINE void fold_where_safe(const Product& p, void (*folded)(const Product&),
                                void (*unfolded)(const Product&)) {
  for (int first = 0, end = 0; first < p.panels; first = end) {
    const bool folds = can_fold<kPowersOfTwo>(p, first);
    end = first + 1;
    while (end < p.panels && can_fold<kPowersOfTwo>(p, end) == folds) ++end;
    (folds ? folded : unfolded)(panels_of(p, first, end));
  }
}
