// An instruction set says what can run, and a microarchitecture what is fast. Each has a row here.
#ifndef WOQ_PLAN_TARGETS_H_
#define WOQ_PLAN_TARGETS_H_

#include <string_view>

namespace woq {

struct Target {
  const char* name;
  bool measured;  // on such a CPU; the others are derived from their neighbours and from manuals

  // One row of x.
  int streams;        // panels that a thread reads side by side: 1, 2 or 4
  int prefetch;       // the most bytes that a stream asks for ahead
  int wide_prefetch;  // the same for codes of 6 bits or more, which wait for memory alone

  // Crossovers, in rows of x.
  int fused_rows;       // up to here, codes are decoded in registers
  int fused_fp32_rows;  // the same for fp32 arithmetic
  int fold_rows;        // from here, short groups are folded
  int asymmetric_rows;  // from here, zero points and offsets are

  int tile_columns;  // the widest task of many rows

  // Costs, for one core.
  double memory_bytes_per_cycle;
  double region_cycles;  // to start two spinning threads, hand them the job and meet again
  bool fast_bf16_dot;    // vdpbf16ps beats fp32 multiply-adds
};

const Target& default_target();

// Refuses an unknown name.
const Target& target_named(const char* what, std::string_view name);

// By the vendor string, family and model of CPUID, and whether AVX-512 may be used.
const Target& target_of_cpu(std::string_view vendor, int family, int model, bool avx512);

}  // namespace woq

#endif  // WOQ_PLAN_TARGETS_H_
