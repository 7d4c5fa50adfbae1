// Scales the sums of a run of k and adds them to C. The sums wait here, and are taken a few rows at
// a time between the next run's multiplies, so that the vector and tile units work together.

struct PendingSums {
  static constexpr int kLd = kNrPanels * kPanel;

  alignas(kLineBytes) float values[kMr * kLd];  // int32 with int8 operands
  float* c = nullptr;
  const std::byte* x = nullptr;  // the first row's first XStrip of the run
  int64_t at = 0;                // of the run's parameters
  int strips = 0;                // in the run
  int panels = 0;
  int row = 0;
  int rows = 0;
};

WOQ_INLINE void scale_rows(const Product& p, PendingSums& pending, int count) {
  const int first = pending.row;
  const int end = smaller(first + count, pending.rows);
  if (first == end) return;
  pending.row = end;
  const GroupTile groups = p.b.groups;
  const int64_t lda = p.a.lda;
  const int64_t ldc = p.c.ldc;
  const bool two_panels = pending.panels == kNrPanels;
  const int64_t at[kNrPanels] = {pending.at, pending.at + (two_panels ? groups.panel_stride : 0)};
  const VF scales[kNrPanels] = {load<VF>(groups.scales + at[0]), load<VF>(groups.scales + at[1])};
  const bool has_zeros = kTakesZeros && !Arithmetic::kZerosInOperands && groups.zeros != nullptr;

  float* c = pending.c + first * ldc;
  const std::byte* x = pending.x + first * lda;
  for (int row = first; row < end; ++row, c += ldc, x += lda) {
    const VF x_scale = splat(load<float>(x + offsetof(XStrip, scale)));
    WOQ_UNROLL
    for (int panel = 0; panel < kNrPanels; ++panel) {
      if (panel > 0 && !two_panels) break;
      const float* values = pending.values + row * PendingSums::kLd + panel * kPanel;
      VF sum = kValueBytes == 2 ? load<VF>(values) : to_float(load<VI>(values));
      if (has_zeros) {  // 128 * 383 * 127 is below 2^24, so this is exact
        const VF x_sum = to_float(splat(load<int32_t>(x + offsetof(XStrip, sum))));
        sum = multiply_add(-x_sum, load<VF>(groups.zeros + at[panel]), sum);
      }
      float* out = c + panel * kPanel;
      store(out, multiply_add(sum * x_scale, scales[panel], load<VF>(out)));
    }
  }

  for (int row = first; kTakesOffsets && groups.offsets != nullptr && row < end; ++row) {
    float total = 0;
    for (int strip = 0; strip < pending.strips; ++strip) {
      total += load<XStrip>(pending.x + row * lda + strip * sizeof(XStrip)).total;
    }
    for (int panel = 0; panel < pending.panels; ++panel) {
      float* out = pending.c + row * ldc + panel * kPanel;
      const VF offset = load<VF>(groups.offsets + pending.at + panel * groups.panel_stride);
      store(out, multiply_add(splat(total), offset, load<VF>(out)));
    }
  }
}

__attribute__((noinline)) inline void scale_all_rows(const Product& p, PendingSums& pending) {
  scale_rows(p, pending, kMr);
}
