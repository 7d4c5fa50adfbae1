// The packers. Codes keep their order within a word, so packing any format is a transposition of
// words; it is x that is reordered, since x is small and is converted anyway.

void pack_rows(const std::byte* source, int64_t row_stride, int64_t words, const WordTile& out) {
  constexpr int kLineWords = kLineBytes / 4;
  constexpr int kAhead = 4 * kLineBytes;
  std::byte* const codes = out.codes;
  const int64_t line_bytes = 4 * out.ldb;
  int64_t w = 0;
  // Rows a multiple of 4 KiB apart share an L1 set, so each line is finished once it is touched.
  for (; w + kLineWords <= words; w += kLineWords) {
    WOQ_UNROLL
    for (int row = 0; row < kPanel; row += kLanes) {
      const std::byte* from = source + row * row_stride + 4 * w;
      WOQ_UNROLL
      for (int r = 0; r < kLanes; ++r) prefetch_to_l2(from, r * row_stride + kAhead);
      WOQ_UNROLL
      for (int i = 0; i < kLineWords; i += kLanes) {
        VU lines[kLanes];
        load_transposed(from + 4 * i, row_stride, lines);
        WOQ_UNROLL
        for (int j = 0; j < kLanes; ++j) {
          store(codes + (w + i + j) * line_bytes + 4 * row, lines[j]);
        }
      }
    }
  }
  for (; w < words; ++w) {
    WOQ_UNROLL
    for (int row = 0; row < kPanel; ++row) {
      store(codes + w * line_bytes + 4 * row, load<uint32_t>(source + row * row_stride + 4 * w));
    }
  }
}

void pack_columns(const std::byte* source, int64_t row_stride, int64_t words, int64_t panels,
                  const WordTile& out) {
  // About 64 lines on their way, however narrow the tile.
  const int64_t rows_ahead = 4 * larger<int64_t>(2, 64 / larger<int64_t>(panels, 4));
  const int64_t panel_bytes = 4 * out.panel_stride;
  for (int64_t w = 0; w < words; ++w) {
    const std::byte* from = source + 4 * w * row_stride;
    std::byte* to = out.codes + 4 * w * out.ldb;
    for (int64_t panel = 0; panel < panels; ++panel) {
      // A panel is a quarter of a line of each of four rows, so it fetches for one of them.
      prefetch_to_l2(from, panel * kPanel + (rows_ahead + panel % 4) * row_stride);
      VU line[kPanelVectors];
      load_interleaved(from + panel * kPanel, row_stride, line);
      WOQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        store(to + panel * panel_bytes + v * kVectorBytes, line[v]);
      }
    }
  }
}
