// How the outer reduction is unrolled. The reduction follows it, and `explain` reports it.
#ifndef WOQ_REDUCE_UNROLL_H_
#define WOQ_REDUCE_UNROLL_H_

namespace woq::kernel {

// Parts that one pass adds. Each holds a general register, of which x86-64 has about 8 to spare,
// and parts that lie a power of two apart share a set of L1, which has 8 ways or more.
inline constexpr int kMaxUnroll = 8;

// The fewest passes whose unroll divides the extent, if that is at most one more than the fewest
// of all: 9 parts go as 3 x 3, 12 as 2 x 6, and 11 as 6 + 5.
static constexpr int reduction_unroll(int extent) {
  if (extent <= kMaxUnroll) return extent > 0 ? extent : 1;
  const int fewest = (extent + kMaxUnroll - 1) / kMaxUnroll;
  const int passes = extent % fewest != 0 && extent % (fewest + 1) == 0 ? fewest + 1 : fewest;
  return (extent + passes - 1) / passes;
}

// Vectors that one step sums: 4, 2 or 1, in what the weights leave of the registers after one for
// a product and three for the constants of rounding. More than 4 gain nothing on two adders.
static constexpr int reduction_width(int registers, int weights) {
  const int spare = registers - 4 - weights;
  return spare >= 4 ? 4 : spare >= 2 ? 2 : 1;
}

}  // namespace woq::kernel

#endif  // WOQ_REDUCE_UNROLL_H_
