// The kernel contract: what the runtime hands to a micro-kernel, and the table in which an engine
// (an ISA and an arithmetic) offers its stages. Generated code is built against this text, so a
// change to a structure raises kContractVersion.
//
// A stage never allocates, schedules, throws or keeps state, and needs no alignment of B.
#ifndef WOQ_CONTRACT_H_
#define WOQ_CONTRACT_H_

#include <cstddef>
#include <cstdint>

namespace woq::kernel {

inline constexpr int32_t kContractVersion = 3;

inline constexpr int kPanel = 16;      // columns: one 32-bit word of each fills a cache line
inline constexpr int kLineBytes = 64;  // one row of a panel
inline constexpr int kStep = 16;       // depths are multiples of this; x is padded with zeros
// 128 products of an int16 and a code less its zero point (at most 383) stay within an int32.
// Larger operands ask for a smaller x: see MultiplyStages::reach. Only the fold to bytes in tile
// registers has longer strips.
inline constexpr int kMaxStrip = 128;
inline constexpr int kTileRows = 16;  // of an AMX tile register

// A strip is a run of k that has one scale in x and one in W. Its products are summed from zero,
// scaled, and added to C; strips are taken in order of k. This describes one strip of one row.
struct XStrip {
  float scale;    // turns a sum of products into fp32
  int32_t start;  // the accumulator's first value, which cancels MultiplyStages::bias
  int32_t sum;    // of the integer values, for zero points
  float total;    // of the real values, for offsets
};

// A value of x that its strip cannot hold. The strip has zero in its place.
struct Outlier {
  int32_t k;
  float value;
  int32_t row = 0;  // of C, which the runtime sets
};

// Converted x. Within each 8 values, k is in the order in which the format decodes it.
struct ATile {
  const std::byte* values;
  const std::byte* strips;  // XStrips
  int64_t lda;              // bytes between rows, of both: one set of row addresses serves them
};

// The parameters of W, in fp32. Those of panel p, depth k and column j < kPanel are at
// p * panel_stride + (k >> shift) * span_stride + j. With one group a row, span_stride is 0.
struct GroupTile {
  const float* scales;
  const float* zeros;    // whole numbers, less the format's default zero point; or null
  const float* offsets;  // or null
  int64_t panel_stride;
  int32_t span_stride;
  int32_t shift;
};

// A matrix of 32-bit words, each with consecutive k of one column from the low bits up: four
// 8-bit codes or eight 4-bit ones. Word (r, column j of panel p) is at
// codes + 4 * (p * panel_stride + r * ldb + j). A packed weight has ldb = kPanel.
struct BTile {
  const std::byte* codes;
  int64_t ldb;
  int64_t panel_stride;
  GroupTile groups;
};

struct CTile {
  float* values;
  int64_t ldc;
};

enum class LoopOrder : int32_t {
  kVertical,    // one dequantized B tile, in L1, serves every row band
  kHorizontal,  // a row band stays while the dequantized B tiles, in L2, pass
};

// C += A * B. Kernels read and write whole panels: the runtime pads N, and only the store is
// masked. An engine with tile registers differs in two ways. It sets C instead of adding to it.
// And it reads A and writes C in whole lines and whole groups of kTileRows rows, for which the
// runtime pads both, with any values.
struct Product {
  ATile a;
  BTile b;
  CTile c;
  int32_t rows;
  int32_t panels;
  int32_t depth;
  int32_t strip;  // divides kMaxStrip, or is the engine's longer one; the last may be short
  int32_t kc;     // a multiple of kMaxStrip
  LoopOrder order;
  std::byte* buffer;      // 64-byte aligned, for two tiles of Kc x Nr values; Kc x Nc if horizontal
  const std::byte* next;  // for `multiply`: the codes that are wanted next, to prefetch
  int64_t next_bytes;     // of each panel
  int64_t ahead;          // for few rows: bytes from each line of codes to one to prefetch
};

// How a row of x is converted.
struct Conversion {
  int32_t strip;
  int32_t codes_per_word;  // selects the order of k
  int32_t bias;            // from MultiplyStages
  float unit;              // from MultiplyStages
  int32_t reach;           // from MultiplyStages
  // If the values of a strip that are within this ratio of its largest stand apart from the rest,
  // they become outliers.
  // 0 asks for no such guard.
  float guard_ratio;
  bool power_of_two;  // scale by a power of two, which keeps short significands exact
  bool surveys;       // make a RowCheck
  bool has_offsets;   // which are applied to the sums
};

// What one row of x asks of the sums of a product: see csrc/runtime/sum_check.h. A column's top is
// no less than the magnitude of any of its weights.
struct RowCheck {
  static constexpr int kSamples = 16;
  static constexpr int kPrefixes = 3;  // of 64, 128 and 256 values of k
  static constexpr int kShortestPrefix = 64;
  static constexpr float kFullWeight = 0.125F;  // of the top

  // A sum is accurate if one of these holds, in units of its column's top:
  float sum_floor;     // its magnitude is at least this;
  float sample_floor;  // the |x| |w| of the samples add up to this;
  float floor;         // those of the first k values add up to this,
  float slope;         // and to k times this.
  // The last holds if the weights of a prefix fall short of full ones by no more than so many.
  float shortfalls[kPrefixes];
  // The bits of some of the largest magnitudes of x, with k in place of their sample_k_bits.
  int32_t samples[kSamples];
};

static constexpr int32_t sample_k_bits(int32_t depth) {
  return static_cast<int32_t>(~0U >> __builtin_clz(depth - 1));
}

// The sums of one row of a panel that have not shown that they are accurate.
struct Suspect {
  int32_t row;
  int32_t panel;
  uint32_t columns;  // a bit for each
};

// These take a product whose sums are finished, and a RowCheck for each of its rows. Its lines of
// codes are dense, and so are the spans of a panel's parameters.
struct CheckStages {
  // Writes the columns' tops, and the sums that are under their floors. Returns their count. It
  // first clears whole rows by their prefixes, while `scan_rows` or more are left for each shortest
  // prefix that it must read. Only that, and 8-bit floats, need the codes to be there.
  int32_t (*find_suspects)(const Product& product, const RowCheck* checks, int32_t scan_rows,
                           int32_t* rows, float* tops, Suspect* suspects);
  // Drops those that the first `samples`, a multiple of four, clear. Returns how many are left.
  int32_t (*clear_suspects)(const Product& product, const RowCheck* checks, const float* tops,
                            int32_t samples, Suspect* suspects, int32_t count);
  // Multiplies the row's `x` by the weights in fp32, and replaces the sums that stay under the
  // floor.
  void (*recompute)(const Product& product, const float* x, const RowCheck& check,
                    const float* tops, Suspect suspect);
};

// What converting a row leaves out.
struct Remainder {
  int32_t outliers;
  RowCheck check;  // if it was asked for
};

// A null stage in a generated table stands for the library's own.
struct MultiplyStages {
  int32_t version;
  int32_t isa;
  int32_t arithmetic;
  int32_t format;

  // What the table was specialized to. It may serve no other layer.
  int32_t strip;  // 0: any
  bool whole_strips;
  int32_t panel_multiple;  // of each product's panels: narrower tiles were left out
  bool takes_zeros;
  bool takes_offsets;

  // An operand is value(code) / unit + bias, where the value has the default zero point taken off.
  int32_t bias;
  float unit;
  // If not 0, operands are as large as this, and x is scaled so that no sum leaves an int32.
  int32_t reach;

  // Converts `depth` values, which it may overwrite.
  Remainder (*convert)(float* x, int32_t depth, const Conversion& how, std::byte* values,
                       XStrip* strips, Outlier* outliers);
  // Dequantizes and multiplies in one, with its own loops over kc and the panels.
  void (*fused)(const Product& product);
  // Writes at most Nr columns of product.b to product.buffer.
  void (*dequantize)(const Product& product);
  // Multiplies by what `dequantize` wrote.
  void (*multiply)(const Product& product);
  // Adds the products of outliers, in fp32, to their rows of product.c.
  void (*add_outliers)(const Product& product, const Outlier* outliers, int32_t count);
  // Optional: set up and restore the thread's tile registers. `saved` has 64 aligned bytes.
  void (*enter)(std::byte* saved, int32_t strip);
  void (*leave)(const std::byte* saved);
  // Optional: `fused` for the unpacked codes of an N x K or a K x N weight, whose rows are b.ldb
  // bytes apart. The buffer has at least 8 * kc bytes, and 16 for each column. They return how
  // many of the first panels they multiplied; the runtime packs the rest.
  int32_t (*multiply_nk)(const Product& product) = nullptr;
  int32_t (*multiply_kn)(const Product& product) = nullptr;
  // The library's fp32 engines have these, and lend them to the others.
  const CheckStages* check = nullptr;
};

// The longest run of k that divides kMaxStrip and lies within one group. group_size 0 is a row.
static constexpr int32_t span_of(int64_t group_size) {
  int32_t span = kMaxStrip;
  while (group_size % span != 0) span /= 2;
  return span;
}

}  // namespace woq::kernel

#endif  // WOQ_CONTRACT_H_
