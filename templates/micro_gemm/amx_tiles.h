// C = A * B in the tile registers.
//
// A run is a stretch of k over which sums stay in the accumulators: a strip where x or W has a
// scale for each, and otherwise the whole depth. A run that is longer than Kc rests in C between B
// tiles, bit for bit, so neither Kc nor the loop order changes the result.
//
// Three things overlap: the multiplies by one B tile, the dequantization of the next, and the
// scaling of the run before. A tile load cannot be forwarded from a store, so the next B tile has a
// buffer of its own.
//
// Only a pass and the dequantization are compiled for each kind of operands. The loops around them
// are compiled once.
class TileLoops {
 public:
  // Operands that are seldom used get no pass of their own for whole tiles.
  template <typename Operands, bool kCommon>
  static WOQ_INLINE void multiply(const Product& product) {
    TileLoops loops(product, Operands::kScaled);
    loops.bits_ = Operands::Format::kBits;
    loops.dequantize_ = dequantize_b_tile<Operands>;
    loops.any_pass_ = &TileLoops::multiply_pass<Operands, false>;
    loops.whole_pass_ = &TileLoops::multiply_pass<Operands, kCommon>;
    loops.multiply_all();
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

  using Pass = void (TileLoops::*)(int row, Place tile, const std::byte* b, Lookahead ahead);

  __attribute__((noinline)) TileLoops(const Product& product, bool scaled)
      : p_(product), one_run_(scaled || (kValueBytes == 2 && product.b.groups.span_stride == 0)) {}

  __attribute__((noinline)) void multiply_all() {
    p_.order == LoopOrder::kVertical ? multiply_vertically() : multiply_horizontally();
    scale_all_rows(p_, pending_);
  }

  WOQ_INLINE Accumulators shape_at(int row, Place tile) const {
    return {p_.rows - row > kTileRows, p_.panels - tile.panel > 1};
  }

  // B tiles go down K, as the codes lie in memory, through two buffers in L1. Each serves every row
  // band, while A streams past.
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
      dequantize_(p_, next_);
      begin_next(after(tile), after, slot ^ 1, passes);
      for (int row = 0; row < p_.rows; row += kMr) (this->*any_pass_)(row, tile, buffer(slot), {});
    }
  }

  // A row band of A stays in L1 while the B tiles of Kc x Nc stream past from L2. The first row
  // band dequantizes the first such tiles. From then on, all the passes share the making of the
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
      dequantize_(p_, next_);
      if (!ready) begin_next({0, k}, after, half, 1);
      int begun = 0;
      int passes_left = 0;
      for (int row = 0; row < p_.rows; row += kMr) {
        for (int slot = 0; slot < tiles; ++slot) {
          const Place tile{slot * kNrPanels, k};
          if (row == 0 && !ready) {
            dequantize_(p_, next_);
            if (slot + 1 < tiles) begin_next(after(tile), after, half + slot + 1, 1);
          } else if (passes_a_tile != 0 && passes_left-- == 0) {
            dequantize_(p_, next_);
            begin_next({begun * kNrPanels, k + p_.kc}, after, tiles - half + begun, passes_a_tile);
            ++begun;
            passes_left = passes_a_tile - 1;
          }
          const auto [high, wide] = shape_at(row, tile);
          const Pass pass = high && wide ? whole_pass_ : any_pass_;
          (this->*pass)(row, tile, buffer(half + slot), horizontal_lookahead(row, tile));
        }
      }
      ready = passes_a_tile != 0;
    }
  }

  // A pass is too short to bring its own operands from memory. So the passes of a row band share
  // the fetching of the next row band, and the later passes over the last B tiles that of the next
  // product's first codes.
  Lookahead horizontal_lookahead(int row, Place tile) const {
    const int64_t lda = p_.a.lda;
    const int depth = smaller(p_.kc, p_.depth - tile.k);
    Lookahead ahead;
    ahead.a_rows = divided_up(kMr, divided_up(p_.panels, kNrPanels));
    ahead.a_bytes = row + kMr < p_.rows ? kMr * lda : int64_t{depth} * kValueBytes - row * lda;
    ahead.a_bytes += tile.panel / kNrPanels * lda * ahead.a_rows;
    if (row == 0 || tile.k + depth < p_.depth) return ahead;
    const int step_lines = divided_up(step_depth(strip_of(p_)) * bits_, 32);
    const int lines = divided_up(step_lines, divided_up(p_.rows, kMr) - 1);
    const int fetched = (row / kMr - 1) * depth * lines / step_lines;
    ahead.code_lines = fetched < depth ? lines : 0;
    ahead.code_bytes = offset_of(p_.b, {tile.panel, tile.k + depth + fetched}, bits_);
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

  // Spreads the dequantization of a tile over `passes` passes. The pace is for half a step.
  template <typename After>
  void begin_next(Place tile, After after, int slot, int passes) {
    next_ = begin_b_tile(p_, bits_, tile, after(tile), buffer(slot));
    pace_ = divided_up(kSlice * step_depth(strip_of(p_)) / (2 * kStep), passes);
    owed_ = 0;
  }

  template <typename Operands>
  WOQ_INLINE void dequantize_what_is_owed(int half_steps) {
    for (owed_ += half_steps * pace_; owed_ >= kSlice; owed_ -= kSlice) {
      if (next_.k < next_.k_end) dequantize_slice<Operands>(p_, next_);
    }
  }

  // One row band times one dequantized B tile. With kWhole, it has 2 x 2 tiles of sums and the
  // order is horizontal, so no tile instruction waits on a branch.
  template <typename Operands, bool kWhole>
  __attribute__((noinline)) void multiply_pass(int row, Place tile, const std::byte* b,
                                               Lookahead ahead) {
    const Accumulators shape = kWhole ? Accumulators{true, true} : shape_at(row, tile);
    const bool streams_a = !kWhole && p_.order == LoopOrder::kVertical;
    // The only row band goes straight on down K, so its sums need not leave the registers.
    const bool sums_stay = streams_a && p_.rows <= kMr;
    const int strip = strip_of(p_);
    const int step = step_depth(strip);
    // A strip's rows are scaled during the next strip's steps; a longer run's, over eight steps.
    const int rows_per_step = one_run_ ? kMr / 8 : kMr * step / strip;
    const int64_t lda = p_.a.lda;
    const std::byte* const a = p_.a.values + row * lda;
    float* const c = p_.c.values + row * p_.c.ldc + tile.panel * kPanel;
    const int k_end = smaller(tile.k + p_.kc, p_.depth);

    for (int k = tile.k; k < k_end;) {
      const int run_begin = one_run_ ? 0 : k;
      const int run_end = one_run_ ? p_.depth : smaller(k + strip, p_.depth);
      if (k == run_begin) {
        shape.zero();
      } else if (!sums_stay) {
        shape.load_from(c, p_.c.ldc);
      }
      const int stop = smaller(run_end, k_end);
      WOQ_NO_UNROLL
      for (; k < stop; k += step, b += step * kBufferBytesPerK) {
        shape.multiply_first_panel(streams_a, a + k * kValueBytes, lda, b);
        if constexpr (!kWhole) dequantize_what_is_owed<Operands>(1);
        shape.multiply_second_panel(streams_a, b);
        dequantize_what_is_owed<Operands>(kWhole ? 2 : 1);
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
    const int shift = __builtin_ctz(strip_of(p_));
    const int rows = smaller(kMr, p_.rows - row);
    const int panels = smaller(kNrPanels, p_.panels - panel);
    pending_.c = c;
    pending_.x = p_.a.strips + row * p_.a.lda + (run_begin >> shift) * sizeof(XStrip);
    pending_.at = parameters_at(p_, panel, run_begin);
    pending_.strips = ((run_end - run_begin - 1) >> shift) + 1;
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
  int bits_ = 0;  // of a code
  void (*dequantize_)(const Product&, BTileCursor&) = nullptr;
  Pass any_pass_ = nullptr;
  Pass whole_pass_ = nullptr;
};

template <typename Operands, bool kCommon = true>
__attribute__((noinline)) void multiply_with(const Product& p) {
  TileLoops::multiply<Operands, kCommon>(p);
}
