// Few rows on an N x K weight, in place. The lanes run along k, so codes need no transposition;
// only the sums of a strip do. Those are exact integers, so the bits are those of a packed weight.

constexpr int kOperands = Codes::kPerWord / Arithmetic::kPerLane;
constexpr int kValuesPerVector = kLanes * Codes::kPerWord;

// Regroups x so that a vector holds operand i for each of the eight words of a vector of codes.
WOQ_INLINE void spread_x(const std::byte* x, VU* out, int64_t stride) {
  if constexpr (kOperands == 2) {
    const VU a = load_halves(x, x + 32);
    const VU b = load_halves(x + 16, x + 48);
    const Zipped once = zip<4>(a, b);
    const Zipped twice = zip<4>(once.low, once.high);
    out[0] = twice.low;
    out[stride] = twice.high;
  } else {
    const Zipped a = zip<4>(load_halves(x, x + 64), load_halves(x + 16, x + 80));
    const Zipped b = zip<4>(load_halves(x + 32, x + 96), load_halves(x + 48, x + 112));
    const Zipped low = zip<8>(a.low, b.low);
    const Zipped high = zip<8>(a.high, b.high);
    out[0] = low.low;
    out[stride] = low.high;
    out[2 * stride] = high.low;
    out[3 * stride] = high.high;
  }
}

// The products of kVectors vectors of one column's codes, by lane. `ahead` leads to the column
// that takes its place in the next eight.
template <int kRows, int kVectors>
WOQ_INLINE void dot_column(const std::byte* codes, int64_t ahead, const VU* x, VU (&sums)[kRows]) {
  asm volatile("" : "+r"(codes));
  if (kRows > 1) asm volatile("" : : : "memory");  // x does not fit in registers
  WOQ_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const VU word = load<VU>(codes + v * kVectorBytes);
    if (v % 2 == 0) prefetch_to_l2(codes, v * kVectorBytes + ahead);
    WOQ_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      const VU w = Arithmetic::decode<Codes>(word, i);
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const VU products = multiply_int16(w, x[(v * kOperands + i) * kRows + r]);
        sums[r] = v + i == 0 ? products : accumulate_int32(sums[r], products);
      }
    }
  }
}

// C[row] += A * B over k_begin <= k < k_end, in runs of kVectors vectors of codes: a strip, or two
// that share a vector.
template <int kRows, int kVectors>
void multiply_nk_rows(const Product& p, int row, int k_begin, int k_end, const VU* first_x) {
  const GroupTile groups = p.b.groups;
  const bool asymmetric = is_asymmetric(groups);
  const bool two_strips = kVectors == 1 && p.strip < kValuesPerVector;
  const int strip = p.strip;
  const int64_t ldb = p.b.ldb;
  const int64_t lda = p.a.lda;
  const int64_t ldc = p.c.ldc;
  const VU* const x_end = first_x + (k_end - k_begin) / kValuesPerVector * kOperands * kRows;
  for (int column = 0; column < p.panels * kPanel; column += kLanes) {
    const std::byte* codes = p.b.codes + column * ldb + k_begin * 4 / Codes::kPerWord;
    int k = k_begin;
    const std::byte* strips = p.a.strips + row * lda + (k >> __builtin_ctz(strip)) * sizeof(XStrip);
    const int64_t first_group = group_index(groups, column / kPanel, 0) + column % kPanel;
    const CTile c{p.c.values + row * ldc + column, ldc};
    const auto add = [&](VU(&sums)[kRows][1]) __attribute__((always_inline)) {
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][0] += Arithmetic::start(strips + r * lda);
      const int64_t at = first_group + group_index(groups, 0, k);
      k += strip;
      __builtin_expect(asymmetric, 0) ? add_strip<Terms::kAny>(sums, strips, lda, groups, at, c)
                                      : add_strip<Terms::kScales>(sums, strips, lda, groups, at, c);
      strips += sizeof(XStrip);
    };

    for (const VU* x = first_x; x != x_end;
         x += kVectors * kOperands * kRows, codes += kVectors * kVectorBytes) {
      VU pairs[kLanes / 2][kRows];
      const auto dot_pair = [&](int pair, const std::byte* from) __attribute__((always_inline)) {
        VU even[kRows];
        VU odd[kRows];
        dot_column<kRows, kVectors>(from, kLanes * ldb, x, even);
        dot_column<kRows, kVectors>(from + ldb, kLanes * ldb, x, odd);
        WOQ_UNROLL
        for (int r = 0; r < kRows; ++r) pairs[pair][r] = zip_and_add<4>(even[r], odd[r]);
      };
      if constexpr (kRows == 1) {
        WOQ_UNROLL
        for (int pair = 0; pair < kLanes / 2; ++pair) dot_pair(pair, codes + 2 * ldb * pair);
      } else {
        WOQ_NO_UNROLL
        for (int pair = 0; pair < kLanes / 2; ++pair) dot_pair(pair, codes + 2 * ldb * pair);
      }
      VU first[kRows][1];
      VU second[kRows][1];
      WOQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const VU left = zip_and_add<8>(pairs[0][r], pairs[1][r]);
        const VU right = zip_and_add<8>(pairs[2][r], pairs[3][r]);
        first[r][0] = low_halves(left, right);
        second[r][0] = high_halves(left, right) + (two_strips ? VU{} : first[r][0]);
      }
      if (two_strips) add(first);
      add(second);
    }
  }
}

template <int kVectors>
WOQ_INLINE void multiply_nk_runs(const Product& p, int k, int k_end) {
  VU* const x = reinterpret_cast<VU*>(p.buffer);
  for (int row = 0; row < p.rows;) {
    const int rows = rows_of_next_pass(p.rows - row, 4);
    for (int r = 0; r < rows; ++r) {
      VU* out = x + r;
      for (int at = k; at < k_end; at += kValuesPerVector, out += kOperands * rows) {
        spread_x(p.a.values + (row + r) * p.a.lda + at * sizeof(Arithmetic::Value), out, rows);
      }
    }
    const auto multiply = rows == 1   ? multiply_nk_rows<1, kVectors>
                          : rows == 2 ? multiply_nk_rows<2, kVectors>
                          : rows == 3 ? multiply_nk_rows<3, kVectors>
                                      : multiply_nk_rows<4, kVectors>;
    multiply(p, row, k, k_end, x);
    row += rows;
  }
}

int32_t multiply_nk(const Product& p) {
  const int run = larger(p.strip, kValuesPerVector);
  const int tail = p.depth % run;
  if (2 * p.strip < kValuesPerVector || tail % kValuesPerVector != 0 || (tail & (tail - 1)) != 0) {
    return 0;
  }
  for (int k = 0; k < p.depth;) {
    const bool last = k == p.depth - tail;
    const int k_end = last ? p.depth : smaller(k + p.kc, p.depth - tail);
    switch ((last ? tail : run) / kValuesPerVector) {
      case 1:
        multiply_nk_runs<1>(p, k, k_end);
        break;
      case 2:
        multiply_nk_runs<2>(p, k, k_end);
        break;
      default:
        multiply_nk_runs<kMaxStrip / kValuesPerVector>(p, k, k_end);
    }
    k = k_end;
  }
  return p.panels;
}
