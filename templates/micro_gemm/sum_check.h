// The stages of CheckStages, for one code type.

// The largest magnitude of some panel's parameter in each of kLanes columns.
WOQ_INLINE VF largest_parameter(const Product& p, const float* values) {
  if (p.b.groups.span_stride == 0) return magnitude_of(load<VF>(values));
  int spans = ((p.depth - 1) >> p.b.groups.shift) + 1;
  VF most[4] = {};
  for (; spans >= 8; spans -= 8, values += 8 * kPanel) {
    WOQ_UNROLL
    for (int i = 0; i < 8; ++i)
      most[i % 4] = larger_magnitude(most[i % 4], load<VF>(values + i * kPanel));
  }
  for (; spans > 0; --spans, values += kPanel)
    most[0] = larger_magnitude(most[0], load<VF>(values));
  return larger(larger(most[0], most[1]), larger(most[2], most[3]));
}

// A column may use little of the range of 8-bit floats, so its own codes count.
WOQ_INLINE VF largest_value(const Product& p, int panel, int j) {
  if (kLargestCodeValue != 0) return splat(kLargestCodeValue);
  const std::byte* line = p.b.codes + 4 * (panel * p.b.panel_stride + j);
  VU8 most{};
  for (int k = 0; k < p.depth; k += 4, line += kLineBytes) {
    most = larger(most, as<VU8>(load<VU>(line) & 0x7F7F7F7FU));
  }
  most = larger(most, as<VU8>(as<VU>(most) >> 16));
  most = larger(most, as<VU8>(as<VU>(most) >> 8));
  return Codes::fp32(Codes::Word{as<VU>(most)}, 0) * Codes::kFp32Unit;
}

// Adds up the magnitudes of the weights from k to `end`, each clipped to `full`.
inline VF sum_clipped_weights(const Product& p, int panel, int j, int k, int end, VF full) {
  const GroupTile& groups = p.b.groups;
  StepCursor<Codes> cursor(p.b.codes + 4 * (panel * p.b.panel_stride + j), kLineBytes, k);
  VF sums[2] = {};
  for (; k < end; k += kStep, cursor.advance(kLineBytes)) {
    const int64_t at = group_index(groups, panel, k) + j;
    const VF scale = load<VF>(groups.scales + at);
    VF offset = groups.offsets != nullptr ? load<VF>(groups.offsets + at) : VF{};
    if (groups.zeros != nullptr) offset -= scale * load<VF>(groups.zeros + at);
    WOQ_UNROLL
    for (int line = 0; line < kStep / Codes::kPerWord; ++line) {
      const auto word = Codes::load_word(cursor.unit, kLineBytes, cursor.step, line);
      WOQ_UNROLL
      for (int i = 0; i < Codes::kPerWord; ++i) {
        const VF w = multiply_add(Codes::fp32(word, i), scale * Codes::kFp32Unit, offset);
        sums[i % 2] += smaller_magnitude(w, full);
      }
    }
  }
  return sums[0] + sums[1];
}

// Lists the rows, of at least `scan_rows`, that a panel's prefixes do not clear, and returns their
// count. `strictest` is the least shortfall that any row allows the shortest prefix.
__attribute__((noinline)) int32_t list_rows(const Product& p, int panel, const VF* top,
                                            const RowCheck* checks, float strictest,
                                            int32_t scan_rows, int32_t* rows) {
  VF clipped[kPanelVectors] = {};
  int32_t count = p.rows;
  int prefix = 0;
  for (int k = 0; prefix < RowCheck::kPrefixes && k < p.depth; ++prefix) {
    const int end = smaller(RowCheck::kShortestPrefix << prefix, p.depth);
    if (int64_t{count} * RowCheck::kShortestPrefix < int64_t{scan_rows} * (end - k)) break;
    VI most{};
    for (int v = 0; v < kPanelVectors; ++v) {
      const VF full = top[v] * RowCheck::kFullWeight;
      clipped[v] += sum_clipped_weights(p, panel, v * kLanes, k, end, full);
      most = larger(most, as<VI>(static_cast<float>(end) - clipped[v] / full) & (top[v] > 0));
    }
    const float shortfall = as<float>(largest_lane(most));
    if (shortfall < strictest && prefix == 0) return 0;
    int32_t left = 0;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t row = rows[left] = prefix == 0 ? i : rows[i];
      left += !(shortfall < checks[row].shortfalls[prefix]);
    }
    count = left;
    k = end;
  }
  return count;
}

int32_t find_suspects(const Product& product, const RowCheck* checks, int32_t scan_rows,
                      int32_t* rows, float* tops, Suspect* suspects) {
  const Product p = product;
  const GroupTile& groups = p.b.groups;
  const bool scans = p.rows >= scan_rows;
  float strictest = __builtin_inff();
  for (int32_t row = 0; scans && row < p.rows; ++row)
    strictest = smaller(strictest, checks[row].shortfalls[0]);
  Suspect* end = suspects;
  for (int panel = 0; panel < p.panels; ++panel) {
    VF top[kPanelVectors];
    WOQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t at = group_index(groups, panel, 0) + v * kLanes;
      top[v] = largest_value(p, panel, v * kLanes);
      if (groups.zeros != nullptr) top[v] += largest_parameter(p, groups.zeros + at);
      top[v] *= largest_parameter(p, groups.scales + at);
      if (groups.offsets != nullptr) top[v] += largest_parameter(p, groups.offsets + at);
      store(tops + panel * kPanel + v * kLanes, top[v]);
    }
    const int32_t count =
        scans ? list_rows(p, panel, top, checks, strictest, scan_rows, rows) : p.rows;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t row = scans ? rows[i] : i;
      const float* const sums = p.c.values + row * p.c.ldc + panel * kPanel;
      uint32_t columns = 0;
      WOQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const VF sum = magnitude_of(load<VF>(sums + v * kLanes));
        columns |= lanes_below(sum, top[v] * checks[row].sum_floor) << (v * kLanes);
      }
      *end = {row, panel, columns};
      end += columns != 0;  // no branch could be predicted
    }
  }
  return static_cast<int32_t>(end - suspects);
}

template <bool kZeros, bool kOffsets>
WOQ_INLINE int32_t clear_with(const Product& p, const RowCheck* checks, const float* tops,
                              int32_t samples, Suspect* suspects, int32_t count) {
  const int32_t k_bits = sample_k_bits(p.depth);
  Suspect* end = suspects;
  for (int32_t i = 0; i < count; ++i) {
    Suspect suspect = suspects[i];
    const RowCheck& check = checks[suspect.row];
    const std::byte* const codes = p.b.codes + 4 * p.b.panel_stride * suspect.panel;
    VF sizes[kPanelVectors] = {};
    for (int32_t first = 0; first < samples && suspect.columns != 0; first += 4) {
      WOQ_UNROLL
      for (int s = 0; s < 4; ++s) {
        const int k = check.samples[first + s] & k_bits;
        const VF x = as<VF>(splat(check.samples[first + s]) & ~k_bits);
        const std::byte* const unit = StepCursor<Codes>(codes, kLineBytes, k).unit;
        const int64_t at = group_index(p.b.groups, suspect.panel, k);
        WOQ_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const auto code = Codes::load_code(unit + v * kVectorBytes, kLineBytes,
                                             k & (StepCursor<Codes>::kUnit - 1));
          const VF w =
              weight_of(Codes::fp32(code, 0), p.b.groups, at + v * kLanes, kZeros, kOffsets);
          sizes[v] = multiply_add(x, magnitude_of(w), sizes[v]);
        }
      }
      uint32_t columns = 0;
      WOQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const VF top = load<VF>(tops + suspect.panel * kPanel + v * kLanes);
        columns |= lanes_below(sizes[v], top * check.sample_floor) << (v * kLanes);
      }
      suspect.columns &= columns;
    }
    if (suspect.columns != 0) *end++ = suspect;
  }
  return static_cast<int32_t>(end - suspects);
}

int32_t clear_suspects(const Product& product, const RowCheck* checks, const float* tops,
                       int32_t samples, Suspect* suspects, int32_t count) {
  const Product p = product;
  const bool offsets = p.b.groups.offsets != nullptr;
  if (p.b.groups.zeros != nullptr) {
    return offsets ? clear_with<true, true>(p, checks, tops, samples, suspects, count)
                   : clear_with<true, false>(p, checks, tops, samples, suspects, count);
  }
  return offsets ? clear_with<false, true>(p, checks, tops, samples, suspects, count)
                 : clear_with<false, false>(p, checks, tops, samples, suspects, count);
}

void recompute(const Product& product, const float* x, const RowCheck& check, const float* tops,
               Suspect suspect) {
  const Product p = product;
  const GroupTile& groups = p.b.groups;
  WOQ_NO_UNROLL
  for (int j = 0; j < kPanel; j += kLanes) {
    const int64_t column = suspect.panel * kPanel + j;
    const VF top = load<VF>(tops + column);
    uint32_t columns = suspect.columns >> j & ((1U << kLanes) - 1);
    StepCursor<Codes> cursor(p.b.codes + 4 * (suspect.panel * p.b.panel_stride + j), kLineBytes, 0);
    VF total{};
    VF size{};
    for (int k = 0; k < p.depth && columns != 0; k += kStep, cursor.advance(kLineBytes)) {
      uint32_t non_zero = 0;
      WOQ_UNROLL
      for (int i = 0; i < kStep; i += kLanes) {
        non_zero |= lanes_below(VF{}, magnitude_of(load<VF>(x + k + i)));
      }
      if (non_zero == 0) continue;
      const int64_t at = group_index(groups, suspect.panel, k) + j;
      const VF scale = load<VF>(groups.scales + at);
      const VF zero = groups.zeros != nullptr ? load<VF>(groups.zeros + at) : VF{};
      const VF offset = groups.offsets != nullptr ? load<VF>(groups.offsets + at) : VF{};
      VF sum{};
      VF step_size{};
      WOQ_UNROLL
      for (int line = 0; line < kStep / Codes::kPerWord; ++line) {
        const auto word = Codes::load_word(cursor.unit, kLineBytes, cursor.step, line);
        WOQ_UNROLL
        for (int i = 0; i < Codes::kPerWord; ++i) {
          const VF value = multiply_add(Codes::fp32(word, i), splat(Codes::kFp32Unit), -zero);
          const VF term = x[k + line * Codes::kPerWord + i] * multiply_add(value, scale, offset);
          sum += term;
          step_size += magnitude_of(term);
        }
      }
      total += sum;
      size += step_size;
      const float floor = larger(check.floor, check.slope * static_cast<float>(k + kStep));
      columns &= lanes_below(size, top * floor);
    }
    float* const sums = p.c.values + suspect.row * p.c.ldc + column;
    for (; columns != 0; columns &= columns - 1) {
      sums[__builtin_ctz(columns)] = total[__builtin_ctz(columns)];
    }
  }
}

constexpr CheckStages kCheckStages = {find_suspects, clear_suspects, recompute};
