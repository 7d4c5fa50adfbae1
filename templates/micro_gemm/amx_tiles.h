// C = A * B in the tile registers.
//
// A run is a stretch of k over which sums stay in the accumulators: a block where x or W has a
// scale for each, and otherwise the whole depth. A run that is longer than Kc rests in C between B
// tiles, bit for bit, so neither Kc nor the loop order changes the result.
//
// Three things overlap: the multiplies by one B tile, the dequantization of the next, and the
// scaling of the run before. A tile load cannot be forwarded from a store, so the next B tile has a
// buffer of its own.
template <typename Operands>
class TileLoops {
 public:
  explicit TileLoops(const Product& product)
      : p_(product),
        one_run_(Operands::kScaled || (kValueBytes == 2 && product.b.groups.span_stride == 0)) {}

  void multiply() {
    p_.order == LoopOrder::kVertical ? multiply_vertically() : multiply_horizontally();
    if constexpr (!Operands::kScaled) scale_all_rows(p_, pending_);
  }

 private:
  // The next tile's slices are owed in these fractions.
  static constexpr int kSlice = 1 << 12;

  // What each step of a pass fetches into L2, for a later pass.
  struct Lookahead {
    int64_t a_bytes = 0;     // from the first line of A that the step reads
    int64_t code_bytes = 0;  // from the product's codes
    int a_rows = 0;
    int code_lines = 0;  // of each panel
  };

  // B tiles go down K, as the codes lie in memory, through two buffers in L1. Each serves every row
  // block, while A streams past.
  void multiply_vertically() {
    const auto after = [this](Place tile) -> Place {
      if (tile.k + p_.kc < p_.depth) return {tile.panel, tile.k + p_.kc};
      if (tile.panel + kNrPanels < p_.panels) return {tile.panel + kNrPanels, 0};
      return {0, p_.depth};
    };
    const int passes = divided_up(p_.rows, kMr);
    begin_next({0, 0}, after, 0, passes);
    int slot = 0;
    for (Place tile{0, 0}; tile.k < p_.depth; tile = after(tile), slot ^= 1) {
      dequantize_b_tile<Operands>(p_, next_);
      begin_next(after(tile), after, slot ^ 1, passes);
      for (int row = 0; row < p_.rows; row += kMr) multiply_pass(row, tile, buffer(slot), {});
    }
  }

  // A row block of A stays in L1 while the B tiles of Kc x Nc stream past from L2. The first row
  // block dequantizes the first such tiles. From then on, all the passes share the making of the
  // next ones, in the other half of the buffer.
  void multiply_horizontally() {
    const auto after = [this](Place tile) -> Place {
      if (tile.panel + kNrPanels < p_.panels) return {tile.panel + kNrPanels, tile.k};
      return {0, smaller(tile.k + p_.kc, p_.depth)};
    };
    const int tiles = divided_up(p_.panels, kNrPanels);
    bool ready = false;
    for (int k = 0, half = 0; k < p_.depth; k += p_.kc, half = tiles - half) {
      const int passes_a_tile = k + p_.kc < p_.depth ? divided_up(p_.rows, kMr) - int{!ready} : 0;
      dequantize_b_tile<Operands>(p_, next_);
      if (!ready) begin_next({0, k}, after, half, 1);
      int begun = 0;
      int passes_left = 0;
      for (int row = 0; row < p_.rows; row += kMr) {
        for (int slot = 0; slot < tiles; ++slot) {
          const Place tile{slot * kNrPanels, k};
          if (row == 0 && !ready) {
            dequantize_b_tile<Operands>(p_, next_);
            if (slot + 1 < tiles) begin_next(after(tile), after, half + slot + 1, 1);
          } else if (passes_a_tile != 0 && passes_left-- == 0) {
            dequantize_b_tile<Operands>(p_, next_);
            begin_next({begun * kNrPanels, k + p_.kc}, after, tiles - half + begun, passes_a_tile);
            ++begun;
            passes_left = passes_a_tile - 1;
          }
          multiply_pass(row, tile, buffer(half + slot), horizontal_lookahead(row, tile));
        }
      }
      ready = passes_a_tile != 0;
    }
  }

  // A pass is too short to bring its own operands from memory. So the passes of a row block share
  // the fetching of the next row block, and the later passes over the last B tiles that of the next
  // product's first codes.
  Lookahead horizontal_lookahead(int row, Place tile) const {
    constexpr int kBits = Operands::Format::kBits;
    const int64_t lda = p_.a.lda;
    const int depth = smaller(p_.kc, p_.depth - tile.k);
    Lookahead ahead;
    ahead.a_rows = divided_up(kMr, divided_up(p_.panels, kNrPanels));
    ahead.a_bytes = row + kMr < p_.rows ? kMr * lda : int64_t{depth} * kValueBytes - row * lda;
    ahead.a_bytes += tile.panel / kNrPanels * lda * ahead.a_rows;
    if (row == 0 || tile.k + depth < p_.depth) return ahead;
    const int step_lines = divided_up(step_depth(block_of(p_)) * kBits, 32);
    const int lines = divided_up(step_lines, divided_up(p_.rows, kMr) - 1);
    const int fetched = (row / kMr - 1) * depth * lines / step_lines;
    ahead.code_lines = fetched < depth ? lines : 0;
    ahead.code_bytes = offset_of(p_.b, {tile.panel, tile.k + depth + fetched}, kBits);
    return ahead;
  }

  WOQ_INLINE void prefetch(Lookahead& ahead, const std::byte* a) const {
    for (int r = 0; r < ahead.a_rows; ++r) prefetch_to_l2(a, ahead.a_bytes + r * p_.a.lda);
    for (int line = 0; line < ahead.code_lines; ++line, ahead.code_bytes += 4 * p_.b.ldb) {
      prefetch_to_l2(p_.b.codes, ahead.code_bytes);
      prefetch_to_l2(p_.b.codes, ahead.code_bytes + 4 * p_.b.panel_stride);
    }
  }

  static int divided_up(int a, int b) { return (a + b - 1) / b; }

  std::byte* buffer(int slot) const { return p_.buffer + int64_t{slot} * p_.kc * kBufferBytesPerK; }

  // Spreads the dequantization of a tile over `passes` passes, at two places in each step.
  template <typename After>
  void begin_next(Place tile, After after, int slot, int passes) {
    next_ = begin_b_tile<Operands>(p_, tile, after(tile), buffer(slot));
    pace_ = divided_up(kSlice * step_depth(block_of(p_)) / (2 * kStep), passes);
    owed_ = 0;
  }

  WOQ_INLINE void dequantize_what_is_owed() {
    for (owed_ += pace_; owed_ >= kSlice; owed_ -= kSlice) {
      if (next_.k < next_.k_end) dequantize_slice<Operands>(p_, next_);
    }
  }

  template <int kTile>
  static WOQ_INLINE void load_operands(bool streams, const std::byte* from, int64_t stride) {
    streams ? stream_tile<kTile>(from, stride) : load_tile<kTile>(from, stride);
  }

  // Each load comes just before its first multiply, since tile registers are not renamed.
  WOQ_INLINE void multiply_step(Accumulators shape, bool streams_a, const std::byte* a, int64_t lda,
                                const std::byte* b) {
    load_operands<kB0>(!streams_a, b, kBufferRowBytes);
    load_operands<kA0>(streams_a, a, lda);
    multiply_tiles<kC00, kA0, kB0>();
    if (shape.two_tiles_high) {
      load_operands<kA1>(streams_a, a + kTileRows * lda, lda);
      multiply_tiles<kC10, kA1, kB0>();
    }
    dequantize_what_is_owed();
    if (shape.two_panels_wide) {
      load_operands<kB1>(!streams_a, b + kLineBytes, kBufferRowBytes);
      multiply_tiles<kC01, kA0, kB1>();
      if (shape.two_tiles_high) multiply_tiles<kC11, kA1, kB1>();
    }
    dequantize_what_is_owed();
  }

  // One row block times one dequantized B tile.
  __attribute__((noinline)) void multiply_pass(int row, Place tile, const std::byte* b,
                                               Lookahead ahead) {
    const Accumulators shape{p_.rows - row > kTileRows, p_.panels - tile.panel > 1};
    const bool streams_a = p_.order == LoopOrder::kVertical;
    // The only row block goes straight on down K, so its sums need not leave the registers.
    const bool sums_stay = streams_a && p_.rows <= kMr;
    const int block = block_of(p_);
    const int step = step_depth(block);
    // A block's rows are scaled during the next block's steps; a longer run's, over eight steps.
    const int rows_per_step = one_run_ ? kMr / 8 : kMr * step / block;
    const int64_t lda = p_.a.lda;
    const std::byte* const a = p_.a.values + row * lda;
    float* const c = p_.c.values + row * p_.c.ldc + tile.panel * kPanel;
    const int k_end = smaller(tile.k + p_.kc, p_.depth);

    for (int k = tile.k; k < k_end;) {
      const int run_begin = one_run_ ? 0 : k;
      const int run_end = one_run_ ? p_.depth : smaller(k + block, p_.depth);
      if (k == run_begin) {
        shape.zero();
      } else if (!sums_stay) {
        shape.load_from(c, p_.c.ldc);
      }
      const int stop = smaller(run_end, k_end);
      WOQ_NO_UNROLL
      for (; k < stop; k += step, b += step * kBufferBytesPerK) {
        multiply_step(shape, streams_a, a + k * kValueBytes, lda, b);
        prefetch(ahead, a + k * kValueBytes);
        if constexpr (!Operands::kScaled) scale_rows(p_, pending_, rows_per_step);
      }
      if (stop != run_end) {
        if (!sums_stay) shape.store_to(c, p_.c.ldc);
      } else if constexpr (Operands::kScaled) {
        shape.store_to(c, p_.c.ldc);
      } else {
        if (pending_.row < pending_.rows) scale_all_rows(p_, pending_);
        shape.store_to(pending_.values, PendingSums::kLd);
        hold_for_scaling(row, tile.panel, run_begin, run_end, c);
      }
    }
  }

  WOQ_INLINE void hold_for_scaling(int row, int panel, int run_begin, int run_end, float* c) {
    const int shift = __builtin_ctz(block_of(p_));
    const int rows = smaller(kMr, p_.rows - row);
    const int panels = smaller(kNrPanels, p_.panels - panel);
    pending_.c = c;
    pending_.x = p_.a.blocks + row * p_.a.lda + (run_begin >> shift) * sizeof(XBlock);
    pending_.at = parameters_at(p_, panel, run_begin);
    pending_.blocks = ((run_end - run_begin - 1) >> shift) + 1;
    pending_.panels = panels;
    pending_.row = 0;
    pending_.rows = rows;
    if (run_begin != 0) return;
    for (const int64_t ldc = p_.c.ldc; c != pending_.c + rows * ldc; c += ldc) {
      store(c, VF{});
      store(c + (panels - 1) * kPanel, VF{});
    }
  }

  PendingSums pending_;
  const Product p_;
  BTileCursor next_;
  int pace_ = 0;
  int owed_ = 0;
  const bool one_run_;
};

template <typename Operands>
__attribute__((noinline)) void multiply_with(const Product& p) {
  TileLoops<Operands>(p).multiply();
}
