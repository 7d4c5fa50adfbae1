// The operations of a loop on small matrices of fp32, as in a recurrent layer's chunks. Their
// right operand and their result have dense rows of whole vectors.

constexpr int kTileRows = 4;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // half of the registers hold sums

WOQ_INLINE std::byte* element_of(const Strided& m, int64_t row, int64_t col) {
  return m.data + row * m.row_stride + col * m.col_stride;
}

// A solve is forward substitution: each row is b's, less the product of a and the rows above it.
template <bool kSolves, int kRows, int kVectors>
WOQ_INLINE void compute_tile(const Elements& e, int64_t row, int64_t col) {
  const Strided a = e.operands[0], b = e.operands[1], out = e.out;
  const Strided right = kSolves ? out : b;
  const auto factor = [&](int r, int64_t k) {
    return splat(load<float>(element_of(a, row + r, k)));
  };
  VF sums[kRows][kVectors] = {};
  for (int64_t k = 0, depth = kSolves ? row : e.depth; k < depth; ++k) {
    const std::byte* const values = element_of(right, k, col);
    WOQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add(factor(r, k), Fp32::read(values, v * kLanes), sums[r][v]);
      }
    }
  }
  WOQ_UNROLL
  for (int r = 0; r < kRows; ++r) {
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kSolves) {
        WOQ_UNROLL
        for (int above = 0; above < r; ++above) {
          sums[r][v] = multiply_add(factor(r, row + above), sums[above][v], sums[r][v]);
        }
        sums[r][v] = Fp32::read(element_of(b, row + r, col), v * kLanes) - sums[r][v];
      }
      Fp32::write(element_of(out, row + r, col), v * kLanes, sums[r][v]);
    }
  }
}

template <bool kSolves, int kVectors>
WOQ_INLINE void compute_columns(const Elements& e, int64_t col) {
  int64_t row = 0;
  for (; row + kTileRows <= e.rows; row += kTileRows) {
    compute_tile<kSolves, kTileRows, kVectors>(e, row, col);
  }
  for (; row < e.rows; ++row) compute_tile<kSolves, 1, kVectors>(e, row, col);
}

template <bool kSolves>
void compute_matrix(const Elements& e) {
  constexpr int kTileCols = kTileVectors * kLanes;
  int64_t col = 0;
  for (; col + kTileCols <= e.cols; col += kTileCols)
    compute_columns<kSolves, kTileVectors>(e, col);
  for (; col < e.cols; col += kLanes) compute_columns<kSolves, 1>(e, col);
}
