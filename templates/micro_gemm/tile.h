// The register tile that both vector strategies share, so that they give the same bits.
// `Source` says where operands come from: straight from codes, or from the L1 buffer.

using Vector = Arithmetic::Vector;

// The addresses of some rows. Each is hidden from the optimizer, which would otherwise keep a sum
// of stride and offset for every load, and run out of registers.
template <int kCount>
struct Rows {
  const std::byte* at[kCount];

  WOQ_INLINE Rows(const std::byte* first, int64_t stride) {
    WOQ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i > 0) first += stride;
      asm volatile("" : "+r"(first));
      at[i] = first;
    }
  }
};

template <typename T>
WOQ_INLINE void keep_in_memory(T& object) {
  asm volatile("" : "+m"(object));
}

// Where vector v of a tile is, in an array that has `panel_stride` between panels.
WOQ_INLINE int64_t vector_offset(int v, int64_t panel_stride) {
  return v / kPanelVectors * panel_stride + int64_t{v % kPanelVectors} * kLanes;
}

// Adds the products of kStep values of k.
template <int kRows, int kVectors, typename Source>
WOQ_INLINE void accumulate_step(Vector (&sums)[kRows][kVectors], const Rows<kRows>& a,
                                Source& source) {
  constexpr int kOperands = Source::kPerWord / Arithmetic::kPerLane;
  // CPUs with AVX-VNNI have a third load port, so they can spend broadcasts to save registers.
  constexpr bool kCrowded = kVnni && Source::kPerWord == 8 && 2 * kRows * kVectors >= kRegisters;
  // Vectors decoded together share each broadcast of x. A lone row keeps its broadcasts instead.
  constexpr int kTogether = kRows == 1 || kCrowded             ? 1
                            : kVectors % (kRegisters / 8) == 0 ? kRegisters / 8
                                                               : kVectors;
  const auto b = source.template next_step<kVectors / kPanelVectors>();
  WOQ_UNROLL
  for (int line = 0; line < kStep / Source::kPerWord; ++line) {
    WOQ_UNROLL
    for (int first = 0; first < kVectors; first += kTogether) {
      // Where broadcasts do not fit in registers, loading them again beats spilling them.
      if (kCrowded || kRows * kOperands > 4) asm volatile("" : : : "memory");
      VU words[kTogether];
      WOQ_UNROLL
      for (int v = 0; v < kTogether; ++v) words[v] = b.word(line, first + v);
      WOQ_UNROLL
      for (int i = 0; i < kOperands; ++i) {
        Vector w[kTogether];
        WOQ_UNROLL
        for (int v = 0; v < kTogether; ++v) w[v] = source.operand(words[v], i, first + v);
        WOQ_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vector x = Arithmetic::broadcast(a.at[r] + 4 * (line * kOperands + i));
          WOQ_UNROLL
          for (int v = 0; v < kTogether; ++v) {
            sums[r][first + v] = Arithmetic::dot(sums[r][first + v], x, w[v]);
          }
        }
      }
    }
  }
}

// Whether add_block has zero points or offsets to apply.
WOQ_INLINE bool is_asymmetric(const GroupTile& groups) {
  return (kTakesZeros && !Arithmetic::kZerosInOperands && groups.zeros != nullptr) ||
         (kTakesOffsets && groups.offsets != nullptr);
}

// Scales the sums of one block and adds them to c. `x` is the first row's XBlock, and `at` the
// block's group_index.
template <bool kAsymmetric, int kRows, int kVectors>
WOQ_INLINE void add_block(const Vector (&sums)[kRows][kVectors], const std::byte* x, int64_t lda,
                          const GroupTile& groups, int64_t at, VF (&c)[kRows][kVectors]) {
  const bool has_zeros = kAsymmetric && !Arithmetic::kZerosInOperands && groups.zeros != nullptr;
  const bool has_offsets = kAsymmetric && groups.offsets != nullptr;
  const auto parameter = [&](const float* values, int v) {
    return load<VF>(values + at + vector_offset(v, groups.panel_stride));
  };
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r, x += lda) {
    asm volatile("" : "+r"(x) : : "memory");  // one row at a time, or GCC loads early and spills
    const auto block = load<XBlock>(x);
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      VU sum = as<VU>(Arithmetic::finish(sums[r][v]));
      if (has_zeros) sum -= as<VU>(truncate_to_int(parameter(groups.zeros, v)) * block.sum);
      const VF real = std::is_same_v<Vector, VF> ? as<VF>(sum) : to_float(as<VI>(sum));
      VF total = multiply_add(real * block.scale, parameter(groups.scales, v), c[r][v]);
      if (has_offsets)
        total = multiply_add(splat(block.total), parameter(groups.offsets, v), total);
      c[r][v] = total;
    }
  }
}

// Out of line, zero points and offsets take no registers from the loop of a symmetric weight.
template <int kRows, int kVectors>
__attribute__((noinline)) void add_asymmetric_block(const Vector (&sums)[kRows][kVectors],
                                                    const std::byte* x, int64_t lda,
                                                    GroupTile groups, int64_t at,
                                                    VF (&c)[kRows][kVectors]) {
  add_block<true>(sums, x, lda, groups, at, c);
}

// C[row, panel] += A * B over k_begin <= k < k_end, for kRows rows and kPanels panels.
template <int kRows, int kPanels, typename Source>
__attribute__((noinline)) void multiply_tile(const Product& p, int row, int panel, int k_begin,
                                             int k_end, const Source& first_step) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int64_t kValueBytes = sizeof(Arithmetic::Value);
  static_assert(kRows * kVectors + 4 <= kRegisters, "operands and products need four registers");
  const int block = kBlock != 0 ? kBlock : p.block;
  const GroupTile groups = p.b.groups;
  const bool asymmetric = is_asymmetric(groups);
  Source source = first_step;
  const int64_t lda = p.a.lda;
  const std::byte* a = p.a.values + row * lda + k_begin * kValueBytes;
  const std::byte* const a_end = a + (k_end - k_begin) * kValueBytes;
  int index = k_begin >> __builtin_ctz(block);
  const std::byte* x = p.a.blocks + row * lda + index * sizeof(XBlock);

  // On the stack, C needs no address registers in the loop.
  VF c[kRows][kVectors];
  float* const first_c = p.c.values + row * p.c.ldc + panel * kPanel;
  const auto c_at = [&, ldc = p.c.ldc](int r, int v) { return first_c + r * ldc + v * kLanes; };
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) c[r][v] = load<VF>(c_at(r, v));
  }

  do {
    keep_in_memory(c);
    Vector sums[kRows][kVectors];
    const Rows<kRows> starts(x, lda);
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Arithmetic::start(starts.at[r]);
    }
    source.begin_block(groups, group_index(groups, panel, index));
    const int64_t bytes = block * kValueBytes;
    const std::byte* const block_end = a + (kWholeBlocks ? bytes : smaller(bytes, a_end - a));
    WOQ_NO_UNROLL
    do {
      accumulate_step(sums, Rows<kRows>(a, lda), source);
      a += kStep * kValueBytes;
    } while (a != block_end);
    const int64_t at = group_index(groups, panel, index);
    if (__builtin_expect(asymmetric, 0)) {
      Vector stored[kRows][kVectors];
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        WOQ_UNROLL
        for (int v = 0; v < kVectors; ++v) stored[r][v] = sums[r][v];
      }
      add_asymmetric_block(stored, x, lda, p.b.groups, at, c);
    } else {
      add_block<false>(sums, x, lda, groups, at, c);
    }
    x += sizeof(XBlock);
    ++index;
  } while (a != a_end);

  keep_in_memory(c);
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) store(c_at(r, v), c[r][v]);
  }
}

// Rows are dealt evenly to the passes that are left: 16 rows go as 6 + 5 + 5, not 6 + 6 + 4.
WOQ_INLINE int rows_of_next_pass(int rows_left, int most) {
  if (rows_left <= most) return rows_left;
  if (rows_left >= most * most) return most;
  const int passes = (rows_left + most - 1) / most;
  return (rows_left + passes - 1) / passes;
}
