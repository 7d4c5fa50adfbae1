// The eight tile registers: 2 x 2 accumulators, two tiles of A and two of B. A step makes four
// multiplies from four loads, and so loads half of what L1 can deliver meanwhile.

using Value = Arithmetic::Value;

constexpr int kC00 = 0;  // kCij is for tile i of the rows and panel j
constexpr int kC01 = 1;
constexpr int kC10 = 2;
constexpr int kC11 = 3;
constexpr int kA0 = 4;
constexpr int kA1 = 5;
constexpr int kB0 = 6;
constexpr int kB1 = 7;

constexpr int kMr = 2 * kTileRows;
constexpr int kNrPanels = 2;
constexpr int kValueBytes = sizeof(Value);

// B is in VNNI order. A row of its buffer has a line for each of the two panels, and each word has
// Arithmetic::kPerLane values of k.
constexpr int kBufferRowBytes = kNrPanels * kLineBytes;
constexpr int kBufferBytesPerK = kBufferRowBytes / Arithmetic::kPerLane;

// The k that one multiply takes: a line of A, or less where a strip ends sooner.
WOQ_INLINE int step_depth(int strip) { return smaller(strip, kLineBytes / kValueBytes); }

WOQ_INLINE int strip_of(const Product& p) { return kStrip != 0 ? kStrip : p.strip; }

// Where the parameters of a panel at k start, in each array of the product's GroupTile.
WOQ_INLINE int64_t parameters_at(const Product& p, int panel, int k) {
  return group_index(p.b.groups, panel, k);
}

// The k over which they stay the same.
WOQ_INLINE int parameter_span(const Product& p) {
  return p.b.groups.span_stride == 0 ? p.depth : 1 << p.b.groups.shift;
}

// What ldtilecfg reads.
struct alignas(kLineBytes) TileConfig {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// One configuration serves a whole job, tails included: loading another takes 200 cycles.
void configure_tiles(std::byte* saved, int32_t strip) {
  store_tile_config(saved);
  const int step_bytes = step_depth(strip) * kValueBytes;
  TileConfig config{};
  config.palette = 1;
  for (int tile = kC00; tile <= kB1; ++tile) {
    config.rows[tile] = tile == kB0 || tile == kB1 ? step_bytes / 4 : kTileRows;
    config.row_bytes[tile] = tile == kA0 || tile == kA1 ? step_bytes : kLineBytes;
  }
  load_tile_config(&config);
}

// ATen remembers what it last loaded on a thread, and does not load it again.
void restore_tiles(const std::byte* saved) {
  if (saved[offsetof(TileConfig, palette)] == std::byte{0}) {
    release_tiles();
  } else {
    load_tile_config(saved);
  }
}

template <int kC, int kA, int kB>
WOQ_INLINE void multiply_tiles() {
  if constexpr (kValueBytes == 2) {
    multiply_bf16_tiles<kC, kA, kB>();
  } else {
    multiply_int8_tiles<kC, kA, kB>();
  }
}

template <int kTile>
WOQ_INLINE void load_operands(bool streams, const std::byte* from, int64_t stride) {
  streams ? stream_tile<kTile>(from, stride) : load_tile<kTile>(from, stride);
}

// The accumulators of one pass over at most Mr x Nr of C. A tail leaves out the tiles that it does
// not need. In the loops for whole passes both fields are constants, which removes the branches.
struct Accumulators {
  bool two_tiles_high;
  bool two_panels_wide;

  WOQ_INLINE void zero() const {
    zero_tile<kC00>();
    if (two_tiles_high) zero_tile<kC10>();
    if (two_panels_wide) zero_tile<kC01>();
    if (two_tiles_high && two_panels_wide) zero_tile<kC11>();
  }

  // The two halves of a step. One of A and B stays in L1, and the other streams past it. Each load
  // comes just before its first multiply, since tile registers are not renamed.
  WOQ_INLINE void multiply_first_panel(bool streams_a, const std::byte* a, int64_t lda,
                                       const std::byte* b) const {
    load_operands<kB0>(!streams_a, b, kBufferRowBytes);
    load_operands<kA0>(streams_a, a, lda);
    multiply_tiles<kC00, kA0, kB0>();
    if (!two_tiles_high) return;
    load_operands<kA1>(streams_a, a + kTileRows * lda, lda);
    multiply_tiles<kC10, kA1, kB0>();
  }

  WOQ_INLINE void multiply_second_panel(bool streams_a, const std::byte* b) const {
    if (!two_panels_wide) return;
    load_operands<kB1>(!streams_a, b + kLineBytes, kBufferRowBytes);
    multiply_tiles<kC01, kA0, kB1>();
    if (two_tiles_high) multiply_tiles<kC11, kA1, kB1>();
  }

  WOQ_INLINE void load_from(const float* c, int64_t ldc) const {
    load_tile<kC00>(c, 4 * ldc);
    if (two_tiles_high) load_tile<kC10>(c + kTileRows * ldc, 4 * ldc);
    if (two_panels_wide) load_tile<kC01>(c + kPanel, 4 * ldc);
    if (two_tiles_high && two_panels_wide) load_tile<kC11>(c + kTileRows * ldc + kPanel, 4 * ldc);
  }

  WOQ_INLINE void store_to(float* c, int64_t ldc) const {
    store_tile<kC00>(c, 4 * ldc);
    if (two_tiles_high) store_tile<kC10>(c + kTileRows * ldc, 4 * ldc);
    if (two_panels_wide) store_tile<kC01>(c + kPanel, 4 * ldc);
    if (two_tiles_high && two_panels_wide) store_tile<kC11>(c + kTileRows * ldc + kPanel, 4 * ldc);
  }
};
