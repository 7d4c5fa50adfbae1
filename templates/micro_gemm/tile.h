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

// Where vector v of a tile is, in an array that has `panel_stride` between panels.
WOQ_INLINE int64_t vector_offset(int v, int64_t panel_stride) {
  return v / kPanelVectors * panel_stride + int64_t{v % kPanelVectors} * kLanes;
}

// Adds the products of kStep values of k. Operands take turns among the chains of sums.
template <int kChains, int kRows, int kVectors, typename Source>
WOQ_INLINE void accumulate_step(Vector (&sums)[kChains][kRows][kVectors], const Rows<kRows>& a,
                                Source& source) {
  constexpr int kOperands = Source::kPerWord / Arithmetic::kPerLane;
  // Decoding bit planes, or bytes to bf16, takes many registers for masks and halves.
  constexpr bool kLaborious = sizeof(typename Source::Word) > sizeof(VU) ||
                              (Source::kDecodes && std::is_same_v<Vector, VF> && kOperands == 2);
  constexpr bool kHoldsProducts =
      Source::kDecodes && !kVnni && Arithmetic::kPerLane == 2 && kRows > 2;
  // CPUs with AVX-VNNI have a third load port, so they can spend broadcasts to save registers.
  constexpr bool kCrowded =
      kVnni && ((Source::kPerWord == 8 && 2 * kRows * kVectors + 4 >= kRegisters) ||
                (kLaborious && kRegisters == 16));
  // Vectors decoded together share each broadcast of x. A lone row keeps its broadcasts instead.
  constexpr int kMostTogether = kLaborious || kHoldsProducts ? 2 : kRegisters / 8;
  constexpr int kTogether = kRows == 1 || kCrowded          ? 1
                            : kVectors % kMostTogether == 0 ? kMostTogether
                                                            : kVectors;
  auto b = source.template next_step<kVectors / kPanelVectors>();
  source.prefetch_rows(a);
  WOQ_UNROLL
  for (int line = 0; line < kStep / Source::kPerWord; ++line) {
    WOQ_UNROLL
    for (int first = 0; first < kVectors; first += kTogether) {
      // Where broadcasts do not fit in registers, loading them again beats spilling them.
      if (kCrowded || kRows * kOperands > 4) asm volatile("" : : : "memory");
      typename Source::Word words[kTogether];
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
            Vector& sum = sums[(line * kOperands + i) % kChains][r][first + v];
            sum = Arithmetic::dot(sum, x, w[v]);
          }
        }
      }
    }
  }
}

WOQ_INLINE bool has_zeros_to_apply(const GroupTile& groups) {
  return kTakesZeros && !Arithmetic::kZerosInOperands && groups.zeros != nullptr;
}

WOQ_INLINE bool is_asymmetric(const GroupTile& groups) {
  return has_zeros_to_apply(groups) || (kTakesOffsets && groups.offsets != nullptr);
}

enum class Terms : uint8_t { kScales, kScalesAndOffsets, kScalesAndZeros, kAny };

// Scales the finished sums of one strip and adds them to c. `x` is the first row's XStrip, and `at`
// the strip's group_index.
template <Terms kTerms, int kRows, int kVectors>
WOQ_INLINE void add_strip(const Vector (&sums)[kRows][kVectors], const std::byte* x, int64_t lda,
                          const GroupTile& groups, int64_t at, CTile c) {
  constexpr bool kAny = kTerms == Terms::kAny;
  const bool has_zeros = kAny ? has_zeros_to_apply(groups) : kTerms == Terms::kScalesAndZeros;
  const bool has_offsets = kAny ? groups.offsets != nullptr : kTerms == Terms::kScalesAndOffsets;
  const auto parameter = [&](const float* values, int v) {
    return load<VF>(values + at + vector_offset(v, groups.panel_stride));
  };
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r, x += lda, c.values += c.ldc) {
    // One row at a time, or GCC loads early and spills.
    asm volatile("" : "+r"(x), "+r"(c.values) : : "memory");
    const VF scale = splat(load<float>(x + offsetof(XStrip, scale)));
    const VF x_total = has_offsets ? splat(load<float>(x + offsetof(XStrip, total))) : VF{};
    const auto x_sum = load<decltype(XStrip::sum)>(x + offsetof(XStrip, sum));
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      VU sum = as<VU>(sums[r][v]);
      if (has_zeros) sum -= as<VU>(truncate_to_int(parameter(groups.zeros, v)) * x_sum);
      const VF real = std::is_same_v<Vector, VF> ? as<VF>(sum) : to_float(as<VI>(sum));
      VF total =
          multiply_add(real * scale, parameter(groups.scales, v), load<VF>(c.values + v * kLanes));
      if (has_offsets) total = multiply_add(x_total, parameter(groups.offsets, v), total);
      store(c.values + v * kLanes, total);
    }
  }
}

// Out of line, zero points and offsets take no registers from the loop of a symmetric weight.
template <int kRows, int kVectors>
__attribute__((noinline)) void add_asymmetric_strip(const Vector (&sums)[kRows][kVectors],
                                                    const std::byte* x, int64_t lda,
                                                    const GroupTile& groups, int64_t at, CTile c) {
  add_strip<Terms::kAny>(sums, x, lda, groups, at, c);
}

// C[row, panel] += A * B over k_begin <= k < k_end, for kRows rows and kPanels panels.
template <int kRows, int kPanels, typename Source>
WOQ_INLINE void multiply_tile(const Product& p, int row, int panel, int k_begin, int k_end,
                              Source& source) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int64_t kValueBytes = sizeof(Arithmetic::Value);
  static_assert(kRows * kVectors + 4 <= kRegisters, "operands and products need four registers");
  // A dot product takes four or five cycles. Integer sums can be split without changing a bit.
  constexpr int kChains =
      kVnni && std::is_same_v<Vector, VU> ? (3 + kRows * kVectors) / (kRows * kVectors) : 1;
  // For few rows, no fold takes a zero point or an offset out of the multiply, so each gets code of
  // its own. That code must have no branch, or GCC keeps the sums in memory.
  constexpr bool kOffsetsInLine = Source::kDecodes && kPanels > 2;
  constexpr bool kZerosInLine = kOffsetsInLine && !Arithmetic::kZerosInOperands;
  const int strip = Source::kPlain ? kMaxStrip : kStrip != 0 ? kStrip : p.strip;
  const GroupTile groups = p.b.groups;
  GroupTile stored_groups = groups;  // for the call, or GCC holds it in vector registers
  if (!Source::kPlain) asm volatile("" : "+m"(stored_groups));
  const bool asymmetric = !Source::kPlain && is_asymmetric(groups);
  const int64_t lda = p.a.lda;
  const std::byte* a = p.a.values + row * lda + k_begin * kValueBytes;
  const std::byte* const a_end = a + (k_end - k_begin) * kValueBytes;
  const std::byte* x = p.a.strips + row * lda + (k_begin >> __builtin_ctz(strip)) * sizeof(XStrip);
  const CTile c{p.c.values + row * p.c.ldc + panel * kPanel, p.c.ldc};

  for (int k = k_begin; a != a_end; k += strip, x += sizeof(XStrip)) {
    Vector sums[kChains][kRows][kVectors];
    Rows<kRows> starts(x, lda);
    source.prefetch_rows(starts);
    WOQ_UNROLL
    for (int i = 0; i < kChains * kRows; ++i) {
      const Vector start = i < kRows ? Arithmetic::start(starts.at[i % kRows]) : Vector{};
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i / kRows][i % kRows][v] = start;
    }
    source.begin_strip(groups, group_index(groups, panel, k), c);
    const int64_t bytes = strip * kValueBytes;
    const std::byte* const strip_end =
        a + (kWholeStrips || Source::kPlain ? bytes : smaller(bytes, a_end - a));
    WOQ_NO_UNROLL
    do {
      accumulate_step(sums, Rows<kRows>(a, lda), source);
      a += kStep * kValueBytes;
    } while (a != strip_end);
    WOQ_UNROLL
    for (int i = kRows; i < kChains * kRows; ++i) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[0][i % kRows][v] += sums[i / kRows][i % kRows][v];
    }

    WOQ_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector& sum = sums[0][i / kVectors][i % kVectors];
      sum = Arithmetic::finish(sum);
    }

    const int64_t at = group_index(groups, panel, k);
    if constexpr (Source::kOffsets) {
      add_strip<Terms::kScalesAndOffsets>(sums[0], x, lda, groups, at, c);
    } else if (__builtin_expect(!asymmetric, 1)) {
      add_strip<Terms::kScales>(sums[0], x, lda, groups, at, c);
    } else if (kOffsetsInLine && !has_zeros_to_apply(groups)) {
      add_strip<Terms::kScalesAndOffsets>(sums[0], x, lda, groups, at, c);
    } else if (kZerosInLine && groups.offsets == nullptr) {
      add_strip<Terms::kScalesAndZeros>(sums[0], x, lda, groups, at, c);
    } else {
      Vector stored[kRows][kVectors];
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        WOQ_UNROLL
        for (int v = 0; v < kVectors; ++v) stored[r][v] = sums[0][r][v];
      }
      add_asymmetric_strip(stored, x, lda, stored_groups, at, c);
    }
  }
}

// Rows are dealt evenly to the passes that are left: 16 rows go as 6 + 5 + 5, not 6 + 6 + 4.
WOQ_INLINE int rows_of_next_pass(int rows_left, int most) {
  if (rows_left <= most) return rows_left;
  if (rows_left >= most * most) return most;
  const int passes = (rows_left + most - 1) / most;
  return (rows_left + passes - 1) / passes;
}
