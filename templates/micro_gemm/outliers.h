// Each outlier of a row of x times its row of B, in fp32.
void add_outliers(const Product& p, const Outlier* outliers, int32_t count) {
  const GroupTile groups = p.b.groups;
  const int64_t panel_bytes = 4 * p.b.panel_stride;
  const int panels = p.panels;
  for (const Outlier* outlier = outliers; outlier != outliers + count; ++outlier) {
    const std::byte* line = p.b.codes + 4 * (outlier->k / Codes::kPerWord * p.b.ldb);
    const int shift = outlier->k % Codes::kPerWord * (32 / Codes::kPerWord);
    const VF x = splat(outlier->value);
    int64_t at = group_index(groups, 0, outlier->k >> __builtin_ctz(p.block));
    float* c = p.c.values;
    for (int panel = 0; panel < panels; ++panel, at += groups.panel_stride, c += kPanel) {
      WOQ_UNROLL
      for (int j = 0; j < kPanel; j += kLanes) {
        const VU word = load<VU>(line + panel * panel_bytes + 4 * j);
        VF w = Codes::fp32(word >> shift, 0) * Codes::kFp32Unit;
        if (groups.zeros != nullptr) w -= load<VF>(groups.zeros + at + j);
        w *= load<VF>(groups.scales + at + j);
        if (groups.offsets != nullptr) w += load<VF>(groups.offsets + at + j);
        store(c + j, multiply_add(x, w, load<VF>(c + j)));
      }
    }
  }
}
