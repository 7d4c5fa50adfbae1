// Dequantizes a B tile, Kc x Nr codes, into an aligned buffer in VNNI order.

// Where a B tile starts. The place after the last is {0, depth}, which in a packed weight is where
// the next product starts.
struct Place {
  int panel;
  int k;
};

WOQ_INLINE int64_t offset_of(const BTile& b, Place place, int bits) {
  return 4 * (place.panel * b.panel_stride + int64_t{place.k} * bits / 32 * b.ldb);
}

// What is left to dequantize of one B tile. It goes a slice at a time: kStep values of k.
struct BTileCursor {
  const std::byte* codes = nullptr;
  std::byte* out = nullptr;
  int64_t ahead = 0;  // bytes to the same line of the tile after this one, which is prefetched
  int panel = 0;
  int panels = 0;
  int k = 0;
  int k_end = 0;
};

WOQ_INLINE BTileCursor begin_b_tile(const Product& p, int bits, Place place, Place after,
                                    std::byte* buffer) {
  const int depth = smaller(p.kc, p.depth - place.k);
  if (depth == 0) return {};
  // Where K ends within a step, the rest of the step multiplies by zeros.
  for (int k = depth; (k & (step_depth(strip_of(p)) - 1)) != 0; k += kStep) {
    __builtin_memset(buffer + k * kBufferBytesPerK, 0, kStep * kBufferBytesPerK);
  }
  const int64_t offset = offset_of(p.b, place, bits);
  return {p.b.codes + offset,
          buffer,
          offset_of(p.b, after, bits) - offset,
          place.panel,
          smaller(kNrPanels, p.panels - place.panel),
          place.k,
          place.k + depth};
}

template <typename Operands>
WOQ_INLINE void dequantize_slice(const Product& p, BTileCursor& cursor) {
  using Codes = typename Operands::Format;
  constexpr int kLines = kStep / Codes::kPerWord;
  constexpr int kOperands = Codes::kPerWord / Arithmetic::kPerLane;
  const BTileCursor tile = cursor;  // a copy, which the stores below cannot alias
  const int64_t line_bytes = 4 * p.b.ldb;
  const int64_t panel_bytes = 4 * p.b.panel_stride;
  const int64_t at = parameters_at(p, tile.panel, tile.k);
  const int step = tile.k / kStep & (Codes::kStepsInUnit - 1);
  if (step == Codes::kStepsInUnit - 1) cursor.codes += StepCursor<Codes>::kUnitLines * line_bytes;
  cursor.out += kStep * kBufferBytesPerK;
  cursor.k += kStep;
  WOQ_UNROLL
  for (int panel = 0; panel < kNrPanels; ++panel) {
    if (panel > 0 && panel == tile.panels) break;
    const Operands operands(p.b.groups, at + panel * p.b.groups.panel_stride);
    WOQ_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const std::byte* codes = tile.codes + panel * panel_bytes;
      Codes::prefetch_word(codes, line_bytes, step, line, tile.ahead);
      auto word = Codes::load_word(codes, line_bytes, step, line);
      WOQ_UNROLL
      for (int i = 0; i < kOperands; ++i) {
        store_operands(tile.out + (line * kOperands + i) * kBufferRowBytes + panel * kLineBytes,
                       operands(word, i));
      }
    }
  }
}

// All that is left of a tile.
template <typename Operands>
__attribute__((noinline)) void dequantize_b_tile(const Product& p, BTileCursor& cursor) {
  while (cursor.k < cursor.k_end) dequantize_slice<Operands>(p, cursor);
}
