// Many rows of a fold to bytes, in the tile registers. A strip of B stays in L1 while the rows of A
// stream past, and its sums leave the tiles once, after eight steps. They are scaled during the
// steps of the next pass, so that the vector and tile units work together.

constexpr int kBufferPanels = kNrPanels;
constexpr int kRowsInStep = kMr * kLineBytes / kFoldedStrip;

struct StoredSums {
  static constexpr int kLd = kNrPanels * kPanel;

  alignas(kLineBytes) float values[kMr * kLd];  // the bits of int32
};

// Adds the rows of stored sums to those of C, one after the other.
class RowScaler {
 public:
  WOQ_INLINE RowScaler(const Product& p, int row, const StoredSums& sums)
      : sums_(sums.values),
        x_(p.a.strips + row * p.a.lda),
        c_(p.c.values + row * p.c.ldc),
        lda_(p.a.lda),
        ldc_(p.c.ldc),
        units_{load<VF>(p.b.groups.scales),
               load<VF>(p.b.groups.scales + (p.panels - 1) * p.b.groups.panel_stride)} {}

  template <int kPanels>
  WOQ_INLINE void add_row() {
    asm volatile("" : "+r"(x_), "+r"(c_));  // or GCC keeps an address for every row of a step
    const VF scale = splat(load<float>(x_ + offsetof(XStrip, scale)));
    WOQ_UNROLL
    for (int v = 0; v < kPanels; ++v) {
      const VF sum = to_float(load<VI>(sums_ + v * kPanel));
      store(c_ + v * kPanel, multiply_add(sum * scale, units_[v], load<VF>(c_ + v * kPanel)));
    }
    sums_ += StoredSums::kLd;
    x_ += lda_;
    c_ += ldc_;
  }

 private:
  const float* sums_;
  const std::byte* x_;
  float* c_;
  int64_t lda_;
  int64_t ldc_;
  VF units_[kNrPanels];
};

// A whole strip of 2 x 2 tiles, after a pass that left its sums in `sums`. The loop has no branch.
// It also fetches a line of the next strip for each row of A, and in each step a line of each
// panel's next codes.
__attribute__((noinline)) void multiply_pass(const Product& strip, int row, StoredSums& sums) {
  const Product p = strip;  // a copy, which the stores to C cannot alias
  constexpr Accumulators kWhole{true, true};
  RowScaler before(p, row - kMr, sums);
  const std::byte* const a = p.a.values + row * p.a.lda;
  const int64_t fetched = int64_t{row / kMr - 1} * kFoldedStrip;
  int64_t ahead = p.ahead;
  kWhole.zero();
  WOQ_NO_UNROLL
  for (int64_t k = 0; k < kFoldedStrip; k += kLineBytes) {
    const std::byte* const b = p.buffer + k * kBufferBytesPerK;
    kWhole.multiply_first_panel(/*streams_a=*/true, a + k, p.a.lda, b);
    kWhole.multiply_second_panel(/*streams_a=*/true, b);
    WOQ_UNROLL
    for (int r = 0; r < kRowsInStep; ++r, ahead += p.a.lda) {
      before.add_row<kNrPanels>();
      asm volatile("" : "+r"(ahead));
      prefetch_to_l2(a, ahead);
    }
    prefetch_to_l2(p.next, fetched + k);
    prefetch_to_l2(p.next, fetched + k + 4 * p.b.panel_stride);
  }
  kWhole.store_to(sums.values, StoredSums::kLd);
}

// Any pass, with nothing to scale meanwhile.
__attribute__((noinline)) void multiply_alone(const Product& p, int row, StoredSums& sums) {
  const Accumulators shape{p.rows - row > kTileRows, p.panels > 1};
  shape.zero();
  for (int64_t k = 0; k < p.depth; k += kLineBytes) {
    const std::byte* const b = p.buffer + k * kBufferBytesPerK;
    shape.multiply_first_panel(/*streams_a=*/true, p.a.values + row * p.a.lda + k, p.a.lda, b);
    shape.multiply_second_panel(/*streams_a=*/true, b);
  }
  shape.store_to(sums.values, StoredSums::kLd);
}

__attribute__((noinline)) void scale_pass(const Product& p, int row, const StoredSums& sums) {
  RowScaler scaler(p, row, sums);
  for (int left = smaller(kMr, p.rows - row); left > 0; --left) {
    p.panels > 1 ? scaler.add_row<2>() : scaler.add_row<1>();
  }
}

// Takes one strip.
void multiply_from_buffer(const Product& p) {
  // Where K ends within a step, the rest of the step multiplies by zeros.
  for (int k = p.depth; k % kLineBytes != 0; k += Arithmetic::kPerLane) {
    __builtin_memset(p.buffer + k * kBufferBytesPerK, 0, size_t{kLineBytes} * p.panels);
  }
  const bool whole = p.panels == kNrPanels && p.depth > kFoldedStrip - kLineBytes;
  StoredSums sums;
  multiply_alone(p, 0, sums);
  int row = kMr;
  for (; row < p.rows; row += kMr) {
    if (whole && p.rows - row > kTileRows) {
      multiply_pass(p, row, sums);
    } else {
      scale_pass(p, row - kMr, sums);
      multiply_alone(p, row, sums);
    }
  }
  scale_pass(p, row - kMr, sums);
}

// A fold adds to C, and takes a strip at a time whatever Kc is.
inline void multiply_in_strips(const Product& product, void (*multiply_folded)(const Product&)) {
  // The units of the strip follow its operands.
  alignas(kLineBytes) std::byte buffer[(kFoldedStrip + kLineBytes) * kBufferBytesPerK];
  Product p = product;
  p.kc = kFoldedStrip;
  p.buffer = buffer;
  for (int row = 0; row < p.rows; ++row) {
    __builtin_memset(p.c.values + row * p.c.ldc, 0, sizeof(float) * kPanel * p.panels);
  }
  multiply_folded(p);
}
