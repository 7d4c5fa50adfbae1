// The register tile that both vector strategies share, so that they give the same bits.
// `Source` says where operands come from: straight from codes, or from the L1 buffer.

using Vector = Arithmetic::Vector;

// Where the parameters of block `block` of panel `panel` start, in each array of a GroupTile.
WOQ_INLINE int64_t group_index(const GroupTile& groups, int panel, int block) {
  return panel * groups.panel_stride + int64_t{block >> groups.shift} * groups.span_stride;
}

// Where vector v of a tile is, in an array that has `panel_stride` between panels.
WOQ_INLINE int64_t vector_offset(int v, int64_t panel_stride) {
  return v / kPanelVectors * panel_stride + int64_t{v % kPanelVectors} * kLanes;
}

// Adds the products of kStep values of k.
template <int kRows, int kVectors, typename Source>
WOQ_INLINE void accumulate_step(Vector (&sums)[kRows][kVectors], const std::byte* a, int64_t lda,
                                Source& source) {
  constexpr int kOperands = Source::kPerWord / Arithmetic::kPerLane;
  // Vectors decoded together share each broadcast of x. A lone row keeps its broadcasts instead.
  constexpr int kTogether = kRows == 1                         ? 1
                            : kVectors % (kRegisters / 8) == 0 ? kRegisters / 8
                                                               : kVectors;
  source.template begin_step<kVectors>();
  WOQ_UNROLL
  for (int line = 0; line < kStep / Source::kPerWord; ++line) {
    WOQ_UNROLL
    for (int first = 0; first < kVectors; first += kTogether) {
      VU words[kTogether];
      WOQ_UNROLL
      for (int v = 0; v < kTogether; ++v) words[v] = source.word(first + v);
      WOQ_UNROLL
      for (int i = 0; i < kOperands; ++i) {
        Vector w[kTogether];
        WOQ_UNROLL
        for (int v = 0; v < kTogether; ++v) w[v] = source.operand(words[v], i, first + v);
        WOQ_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vector x = Arithmetic::broadcast(a + r * lda + 4 * (line * kOperands + i));
          WOQ_UNROLL
          for (int v = 0; v < kTogether; ++v) {
            sums[r][first + v] = Arithmetic::dot(sums[r][first + v], x, w[v]);
          }
        }
      }
    }
    source.next_line();
  }
}

// Scales the sums of one block and adds them to C. `at` is the block's group_index.
template <int kRows, int kVectors, typename V>
WOQ_INLINE void add_block_to_c(V (&sums)[kRows][kVectors], const XBlock* x, int64_t ld_blocks,
                               const GroupTile& groups, int64_t at, float* c, int64_t ldc) {
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Arithmetic::finish(sums[r][v]);
  }
  if constexpr (kTakesZeros && !Arithmetic::kZerosInOperands) {
    if (groups.zeros != nullptr) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const VI zeros =
            truncate_to_int(load<VF>(groups.zeros + at + vector_offset(v, groups.panel_stride)));
        WOQ_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] -= as<V>(zeros * x[r * ld_blocks].sum);
      }
    }
  }
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const VF x_scale = splat(x[r * ld_blocks].scale);
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const VF sum = Arithmetic::kPerLane == 1 ? as<VF>(sums[r][v]) : to_float(as<VI>(sums[r][v]));
      const VF scale = load<VF>(groups.scales + at + vector_offset(v, groups.panel_stride));
      float* out = c + r * ldc + v * kLanes;
      store(out, multiply_add(sum * x_scale, scale, load<VF>(out)));
    }
  }
  if (kTakesOffsets && groups.offsets != nullptr) {
    for (int r = 0; r < kRows; ++r) {
      const VF total = splat(x[r * ld_blocks].total);
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const VF offset = load<VF>(groups.offsets + at + vector_offset(v, groups.panel_stride));
        float* out = c + r * ldc + v * kLanes;
        store(out, multiply_add(total, offset, load<VF>(out)));
      }
    }
  }
}

// C[row, panel] += A * B over k_begin <= k < k_end, for kRows rows and kPanels panels.
template <int kRows, int kPanels, typename Source>
__attribute__((noinline)) void multiply_tile(const Product& p, int row, int panel, int k_begin,
                                             int k_end, Source source) {
  constexpr int kVectors = kPanels * kPanelVectors;
  static_assert(kRows * kVectors + 4 <= kRegisters, "operands and products need four registers");
  const int block = kBlock != 0 ? kBlock : p.block;
  const int64_t lda = p.a.lda;
  const std::byte* a = p.a.values + row * lda + k_begin * sizeof(Arithmetic::Value);
  float* c = p.c.values + row * p.c.ldc + panel * kPanel;
  int index = k_begin >> __builtin_ctz(block);
  for (int k = k_begin; k < k_end; k += block, ++index) {
    const XBlock* x = p.a.blocks + row * p.a.ld_blocks + index;
    Vector sums[kRows][kVectors];
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vector start = Arithmetic::start(x[r * p.a.ld_blocks]);
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = start;
    }
    const int64_t at = group_index(p.b.groups, panel, index);
    source.begin_block(p.b.groups, at);
    const int length = kWholeBlocks ? block : smaller(block, k_end - k);
    const std::byte* const a_end = a + length * sizeof(Arithmetic::Value);
    WOQ_NO_UNROLL
    do {
      accumulate_step(sums, a, lda, source);
      a += kStep * sizeof(Arithmetic::Value);
    } while (a != a_end);
    add_block_to_c(sums, x, p.a.ld_blocks, p.b.groups, at, c, p.c.ldc);
  }
}

// Rows are dealt evenly to the passes that are left: 16 rows go as 6 + 5 + 5, not 6 + 6 + 4.
WOQ_INLINE int rows_of_next_pass(int rows_left, int most) {
  if (rows_left <= most) return rows_left;
  if (rows_left >= most * most) return most;
  const int passes = (rows_left + most - 1) / most;
  return (rows_left + passes - 1) / passes;
}
