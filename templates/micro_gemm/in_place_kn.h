// Few rows on a K x N weight, in place. Memory is fast only along its rows, so eight of them at a
// time are swept across all the columns, and the exact sums of a strip wait in the buffer.

constexpr int kSweepBytes = 8;  // of each column: two words
constexpr int kSweepOperands = 2 * Codes::kPerWord / Arithmetic::kPerLane;
constexpr int kSweepColumns = kVectorBytes;

// Vector v gets the words of columns 4v to 4v + 3 in its low half, and 16 columns on in its high.
WOQ_INLINE void load_words(const std::byte* const* rows, int64_t column, VU (&words)[4]) {
  const Zipped first = zip<1>(load<VU>(rows[0] + column), load<VU>(rows[1] + column));
  const Zipped second = zip<1>(load<VU>(rows[2] + column), load<VU>(rows[3] + column));
  const Zipped low = zip<2>(first.low, second.low);
  const Zipped high = zip<2>(first.high, second.high);
  words[0] = low.low;
  words[1] = low.high;
  words[2] = high.low;
  words[3] = high.high;
}

template <int kRows>
__attribute__((noinline)) void sweep(const std::byte* codes, int64_t ldb, int64_t columns,
                                     const std::byte* a, int64_t lda, VU* sums) {
  VU x[kSweepOperands][kRows];
  WOQ_UNROLL
  for (int i = 0; i < kSweepOperands; ++i) {
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) x[i][r] = Arithmetic::broadcast(a + r * lda + 4 * i);
  }
  const Rows<kSweepBytes> rows(codes, ldb);
  for (int64_t column = 0; column < columns; column += kSweepColumns) {
    // Half a line of each row is used here, so half of the next sweep's rows are fetched.
    const int64_t ahead = column + (kSweepBytes + column / kSweepColumns % 2) * ldb;
    WOQ_UNROLL
    for (int i = 0; i < kSweepBytes; i += 2) prefetch_to_l2(rows.at[i], ahead);
    VU words[2][4];
    load_words(rows.at, column, words[0]);
    load_words(rows.at + 4, column, words[1]);
    WOQ_UNROLL
    for (int v = 0; v < 4; ++v, sums += kRows) {
      if (kRows * kSweepOperands > 4) asm volatile("" : "+m"(x));  // too many for the registers
      VU sum[kRows];
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) sum[r] = sums[r];
      WOQ_UNROLL
      for (int i = 0; i < kSweepOperands; ++i) {
        constexpr int kPerWord = kSweepOperands / 2;
        const VU w = Arithmetic::decode<Codes>(words[i / kPerWord][v], i % kPerWord);
        WOQ_UNROLL
        for (int r = 0; r < kRows; ++r) sum[r] = Arithmetic::dot(sum[r], w, x[i][r]);
      }
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r] = sum[r];
    }
  }
}

// Adds one row's sums of a strip to C, and clears them. Its vectors are `stride` apart.
WOQ_INLINE void add_swept_strip(const Product& p, int panels, int row, int index, VU* sums,
                                int64_t stride) {
  const GroupTile groups = p.b.groups;
  const bool asymmetric = is_asymmetric(groups);
  const std::byte* strip = p.a.strips + row * p.a.lda + index * sizeof(XStrip);
  const VU start = Arithmetic::start(strip);
  float* out = p.c.values + row * p.c.ldc;
  for (int panel = 0; panel < panels; panel += 2, sums += 4 * stride, out += 2 * kPanel) {
    VU sum[4];
    WOQ_UNROLL
    for (int v = 0; v < 4; ++v) {
      sum[v] = sums[v * stride] + start;
      sums[v * stride] = VU{};
    }
    const VU ordered[1][4] = {{low_halves(sum[0], sum[1]), low_halves(sum[2], sum[3]),
                               high_halves(sum[0], sum[1]), high_halves(sum[2], sum[3])}};
    const int64_t at = group_index(groups, panel, index * p.strip);
    asymmetric ? add_strip<Terms::kAny>(ordered, strip, 0, groups, at, {out, 0})
               : add_strip<Terms::kScales>(ordered, strip, 0, groups, at, {out, 0});
  }
}

int32_t multiply_kn(const Product& p) {
  constexpr int kSweepValues = 2 * Codes::kPerWord;
  const int panels = p.panels / 2 * 2;
  VU* const sums = reinterpret_cast<VU*>(p.buffer);
  __builtin_memset(sums, 0, sizeof(int32_t) * smaller(p.rows, 4) * panels * kPanel);
  for (int k = 0, index = 0; k < p.depth; k += p.strip, ++index) {
    for (int row = 0; row < p.rows;) {
      const int rows = rows_of_next_pass(p.rows - row, 4);
      const auto sweep_rows = rows == 1   ? sweep<1>
                              : rows == 2 ? sweep<2>
                              : rows == 3 ? sweep<3>
                                          : sweep<4>;
      for (int at = k; at < smaller(k + p.strip, p.depth); at += kSweepValues) {
        sweep_rows(p.b.codes + at / kSweepValues * kSweepBytes * p.b.ldb, p.b.ldb, panels * kPanel,
                   p.a.values + row * p.a.lda + at * sizeof(Arithmetic::Value), p.a.lda, sums);
      }
      for (int r = 0; r < rows; ++r) add_swept_strip(p, panels, row + r, index, sums + r, rows);
      row += rows;
    }
  }
  return panels;
}
