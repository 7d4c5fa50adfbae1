// The loops of the streaming kernel, for any format.
//
// A panel has its scales after all of its codes, so the kernel does not read it in order. Memory
// is fastest in order, however. So while some panels are multiplied from the cache, the next ones
// are prefetched from their first byte to their last, at an even pace.

// Walks down the codes of kPanels panels, from a multiple of kStreamStep.
template <typename Codes, int kPanels>
struct StreamSource {
  using Word = typename Codes::Word;
  static constexpr int kPerWord = Codes::kPerWord;
  static constexpr bool kDecodes = true;

  StepCursor<Codes> cursor;
  int64_t panel_bytes;

  struct Step {
    Rows<kPanels> panels;
    int step;

    WOQ_INLINE Word word(int word, int v) const {
      return Codes::load_word(panels.at[v / kPanelVectors] + v % kPanelVectors * kVectorBytes,
                              kLineBytes, step, word);
    }
  };

  template <int>
  WOQ_INLINE Step next_step() {
    const Step step{{cursor.unit, panel_bytes}, cursor.step};
    cursor.advance(kLineBytes);
    return step;
  }

  template <int kRows>
  static WOQ_INLINE void prefetch_rows(const Rows<kRows>& /*a*/) {}

  static WOQ_INLINE Vector operand(Word word, int i, int /*v*/) {
    return Arithmetic::decode<Codes>(word, i);
  }
};

// Some rows, and one or two panels. A lone last panel is taken twice, with a `gap` of 0.
struct StreamPass {
  int row;
  int panel;
  int gap;             // from the first panel to the second
  int64_t wanted;      // the next byte to prefetch, from StreamProduct::b
  int64_t step_bytes;  // to prefetch for each kStreamStep
};

// Every other one of kLines lines, from line `which`.
template <int kLines, bool kToL1>
WOQ_INLINE void prefetch_half(const std::byte* first, int which) {
  WOQ_UNROLL
  for (int i = 0; i < (kLines + 1) / 2; ++i) {
    const int line = 2 * i + which;
    if (line >= kLines) break;
    kToL1 ? prefetch_to_l1(first, line * kLineBytes) : prefetch_to_l2(first, line * kLineBytes);
  }
}

// Only a few rows are slow enough to gain from two panels that share each broadcast of x.
constexpr int stream_panels(int rows) { return kLanes == kPanel && rows > 1 ? 2 : 1; }

template <typename Format, int kRows>
__attribute__((noinline)) void stream_segment(const StreamProduct& p, StreamPass& pass,
                                              int segment) {
  using Codes = typename Format::Codes;
  constexpr int kPanels = stream_panels(kRows);
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kChains = kVnni && kRows * kVectors < 4 ? 2 : 1;
  constexpr int kLines = (kPanels * Format::kBytesInStep + kLineBytes - 1) / kLineBytes;
  constexpr int64_t kValueBytes = sizeof(Arithmetic::Value);

  const int64_t lda = p.a.lda;
  const int64_t first_row = segment * p.segment_rows + pass.row;
  const std::byte* a = p.a.values + first_row * lda;
  const std::byte* x = p.a.strips + first_row * lda;
  const std::byte* const panel = p.b + pass.panel * p.panel_bytes;
  const int64_t gap = pass.gap * p.panel_bytes;
  const Format format(p, panel);
  const int64_t step_bytes = pass.step_bytes;
  const bool to_l1 = p.prefetches_to_l1;
  const std::byte* wanted = as<const std::byte*>(as<intptr_t>(p.b) + pass.wanted);
  int64_t k = int64_t{segment} * p.segment;
  const int64_t k_end = smaller<int64_t>(k + p.segment, p.depth);
  const int64_t length = p.strip;
  pass.wanted += (k_end - k) / kStreamStep * step_bytes;
  const std::byte* codes = panel + k * (Codes::kBits * kPanel / 8);

  VF totals[kRows][kVectors] = {};
  VF largest_scale[kVectors] = {};
  VF largest_offset[kVectors] = {};
  // Takes the values that share a scale of x. `kHalf` is 1 for the second group of 16 in a step.
  const auto add_strip = [&](auto half) __attribute__((always_inline)) {
    constexpr int kHalf = decltype(half)::value;
    GroupScale groups[kVectors];
    const auto read_groups = [&]() __attribute__((always_inline)) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        groups[v] = format.read(v / kPanelVectors * gap, k, kHalf, v % kPanelVectors * kLanes);
        largest_scale[v] = larger_magnitude(largest_scale[v], groups[v].scale);
        if (Format::kOffsets) {
          largest_offset[v] = larger_magnitude(largest_offset[v], groups[v].offset);
        }
      }
    };
    // Scales of any type take a branch, across which GCC would keep the sums in memory.
    if constexpr (Format::kGroup == 0) read_groups();

    Vector sums[kChains][kRows][kVectors];
    const Rows<kRows> starts(x, lda);
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[kChains - 1][r][v] = Vector{};
        sums[0][r][v] = Arithmetic::start(starts.at[r]);
      }
    }
    const auto add_half = [&](int which) __attribute__((always_inline)) {
      StreamSource<Codes, kPanels> source{{codes, kLineBytes, 0}, gap};
      if (which == 1) source.cursor.advance(kLineBytes);
      to_l1 ? prefetch_half<kLines, true>(wanted, which)
            : prefetch_half<kLines, false>(wanted, which);
      accumulate_step(sums, Rows<kRows>(a, lda), source);
      a += kStep * kValueBytes;
      if (which == 0) return;
      codes += Codes::kBits * kLineBytes;
      wanted = as<const std::byte*>(as<intptr_t>(wanted) + step_bytes);
    };
    if constexpr (Format::kGroup == 0) {
      const int64_t end = smaller(k + length, k_end);
      WOQ_NO_UNROLL
      do {
        add_half(0);
        add_half(1);
        k += kStreamStep;
      } while (k < end);
    } else {
      add_half(kHalf);
      if constexpr (Format::kGroup != kStep) add_half(1);
      read_groups();
      if (kHalf == 1 || Format::kGroup != kStep) k += kStreamStep;
    }

    // The operations of add_strip, in its order.
    const Rows<kRows> scales(x, lda);
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const VF scale = splat(load<float>(scales.at[r] + offsetof(XStrip, scale)));
      const VF x_total = splat(load<float>(scales.at[r] + offsetof(XStrip, total)));
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kChains > 1) sums[0][r][v] += sums[1][r][v];
        const VF sum = to_float(as<VI>(Arithmetic::finish(sums[0][r][v])));
        VF& total = totals[r][v];
        total = multiply_add(sum * scale, groups[v].scale, total);
        if (Format::kOffsets) total = multiply_add(x_total, groups[v].offset, total);
      }
    }
    x += sizeof(XStrip);
  };
  WOQ_NO_UNROLL
  do {  // NOLINT(bugprone-infinite-loop): add_strip advances k
    add_strip(std::integral_constant<int, 0>{});
    if constexpr (Format::kGroup == kStep) add_strip(std::integral_constant<int, 1>{});
  } while (k < k_end);

  float* const c = p.c.values + segment * p.segment_floats + pass.row * p.c.ldc;
  uint32_t suspects = 0;
  WOQ_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int own_panel = pass.panel + v / kPanelVectors * pass.gap;
    const VF top = largest_scale[v] * Format::kLargestValue + largest_offset[v];
    uint32_t columns = 0;
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(c + r * p.c.ldc + own_panel * kPanel + v % kPanelVectors * kLanes, totals[r][v]);
      const float floor = p.checks != nullptr ? p.checks[first_row + r].sum_floor : 0;
      columns |= lanes_below(magnitude_of(totals[r][v]), top * floor);
    }
    suspects |= uint32_t{columns != 0} << own_panel;
  }
  p.suspect_panels[segment] |= suspects;
}

using SegmentKernel = void (*)(const StreamProduct&, StreamPass&, int);

// `kernels` are for 1 to kStreamRows rows.
void stream_with(const SegmentKernel* kernels, const StreamProduct& p) {
  // Small panels are not far enough ahead to hide a miss.
  constexpr int64_t kMoreAhead = 4096;
  const int passes = (p.rows + kStreamRows - 1) / kStreamRows;
  const int together = stream_panels(p.rows / passes);
  const int64_t bytes = together * p.panel_bytes;
  const int64_t steps = int64_t{passes} * (p.depth / kStreamStep);
  const int64_t step_bytes = (bytes + steps - 1) / steps;
  for (int panel = 0; panel < p.panels; panel += together) {
    const int taken = smaller(together, p.panels - panel);
    const int64_t next = (panel + taken) * p.panel_bytes;
    const bool last = next >= p.b_end - p.b;
    StreamPass pass{0, panel, taken - 1, last ? next - bytes : next + kMoreAhead, step_bytes};
    for (int segment = 0; segment * p.segment < p.depth; ++segment) {
      for (pass.row = 0; pass.row < p.rows;) {
        const int rows = rows_of_next_pass(p.rows - pass.row, kStreamRows);
        kernels[rows - 1](p, pass, segment);
        pass.row += rows;
      }
    }
  }
}
