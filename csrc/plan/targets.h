// An instruction set says what can run, and a microarchitecture what is fast. Each has a row here.
#ifndef WOQ_PLAN_TARGETS_H_
#define WOQ_PLAN_TARGETS_H_

#include <string_view>

namespace woq {

// The rows of x from which a fold pays.
struct FoldRows {
  int groups_of_16;
  int short_groups;
  int asymmetric;  // with zero points or offsets
};

struct Target {
  const char* name;
  bool measured;  // on such a CPU; the others are derived from their neighbours and from manuals

  // Few rows of x.
  int streamed_rows;   // no fold beats the streaming kernel up to here; 0 leaves that kernel unused
  bool streams_to_l1;  // it prefetches into L1, and not only L2
  int panels;          // that the other few-row kernel reads side by side: 1, 2 or 4
  int prefetch;        // the most bytes that a stream asks for ahead
  int wide_prefetch;   // the same for codes of 6 bits or more, which wait for memory alone
  int wide_rows;       // codes of 8 bits do so up to here, and the others with one row

  // Crossovers, in rows of x.
  int fused_rows;       // up to here, codes are decoded in registers
  int fused_fp32_rows;  // the same for fp32 arithmetic
  FoldRows word_fold;
  FoldRows byte_fold;  // it costs more, and each row saves less
  // From here, Winograd's inner product pays even for a weight that gains nothing else from a fold.
  // It needs vector adders besides the multipliers: 0 leaves it unused.
  int winograd_rows;

  int tile_columns;  // the widest task of many rows

  // Costs, for one core.
  double memory_bytes_per_cycle;
  double region_cycles;  // to start two spinning threads, hand them the job and meet again
  bool fast_bf16_dot;    // vdpbf16ps beats fp32 multiply-adds

  const FoldRows& fold_rows(int value_bytes) const {
    return value_bytes == 1 ? byte_fold : word_fold;
  }
};

const Target& default_target();

// Refuses an unknown name.
const Target& target_named(const char* what, std::string_view name);

// The row of a CPU or of its nearest relative, by what CPUID says and whether AVX-512 may be used.
// A relative's row does not count as measured.
Target target_of_cpu(std::string_view vendor, int family, int model, bool avx512, int stepping = 0);

}  // namespace woq

#endif  // WOQ_PLAN_TARGETS_H_
