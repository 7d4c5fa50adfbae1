// The weight of an fp32 operand, whose parameters are at `at`.
WOQ_INLINE VF weight_of(VF operand, const GroupTile& groups, int64_t at, bool zeros, bool offsets) {
  VF w = operand * Codes::kFp32Unit;
  if (zeros) w -= load<VF>(groups.zeros + at);
  const VF scale = load<VF>(groups.scales + at);
  return offsets ? multiply_add(w, scale, load<VF>(groups.offsets + at)) : w * scale;
}

// Each outlier of x times its row of B, in fp32.
template <bool kAsymmetric>
WOQ_INLINE void add_outlier(const Product& p, Outlier outlier) {
  const GroupTile groups = p.b.groups;
  const int64_t panel_bytes = 4 * p.b.panel_stride;
  const int64_t line_bytes = 4 * p.b.ldb;
  const std::byte* unit = StepCursor<Codes>(p.b.codes, line_bytes, outlier.k).unit;
  const int i = outlier.k & (StepCursor<Codes>::kUnit - 1);
  const VF x = splat(outlier.value);
  int64_t at = group_index(groups, 0, outlier.k);
  float* c = p.c.values + outlier.row * p.c.ldc;
  for (float* const end = c + p.panels * kPanel; c != end;
       c += kPanel, unit += panel_bytes, at += groups.panel_stride) {
    WOQ_UNROLL
    for (int j = 0; j < kPanel; j += kLanes) {
      const VF w = weight_of(Codes::fp32(Codes::load_code(unit + 4 * j, line_bytes, i), 0), groups,
                             at + j, kAsymmetric && groups.zeros != nullptr,
                             kAsymmetric && groups.offsets != nullptr);
      store(c + j, multiply_add(x, w, load<VF>(c + j)));
    }
  }
}

void add_outliers(const Product& product, const Outlier* outliers, int32_t count) {
  const Product p = product;  // a copy, which the stores to C cannot alias
  const bool asymmetric = p.b.groups.zeros != nullptr || p.b.groups.offsets != nullptr;
  for (const Outlier* outlier = outliers; outlier != outliers + count; ++outlier) {
    asymmetric ? add_outlier<true>(p, *outlier) : add_outlier<false>(p, *outlier);
  }
}
