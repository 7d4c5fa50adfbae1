// What the planner is asked, and what it answers.
#ifndef WOQ_PLAN_PLAN_H_
#define WOQ_PLAN_PLAN_H_

#include <woq/types.h>

#include <cstdint>
#include <tuple>

#include "base/engine.h"
#include "contract.h"

namespace woq {

enum class Storage : int32_t {
  kPacked,
  kRows,     // in place, N x K or any strides but the next
  kColumns,  // in place, K x N
};

struct Problem {
  int64_t m = 0;      // of several layers, the most rows that one has
  int64_t n = 0;      // of several layers, the sum
  int64_t depth = 0;  // K, padded
  Format format = Format::kInt8;
  int64_t group_size = 0;  // 0 if no parameter varies along a row
  bool has_zeros = false;
  bool has_offsets = false;
  bool reordered = false;  // by g_idx
  Storage storage = Storage::kPacked;
  DType x_dtype = DType::kFloat32;
  DType y_dtype = DType::kFloat32;
  bool x_is_mxfp4 = false;
  Precision precision = Precision::kAuto;
  bool batch_invariant = false;
  int threads = 1;  // the most that the caller allows
  // How many fewer rows than m the layers have on average, as a mixture's experts do.
  int64_t mean_shortfall = 0;

  // One engine serves them all, so this decides which.
  int64_t mean_rows() const { return m - mean_shortfall; }

  // Plans are remembered by these, so every field is among them.
  auto fields() const {
    return std::tie(m, n, depth, format, group_size, has_zeros, has_offsets, reordered, storage,
                    x_dtype, y_dtype, x_is_mxfp4, precision, batch_invariant, threads,
                    mean_shortfall);
  }
};

// The choices that decide the bits of the result.
struct Numerics {
  const Engine* engine = nullptr;
  int32_t strip = 0;  // see kernel::Conversion
  float guard_ratio = 0;
  bool power_of_two = false;
  bool checks_sums = false;  // see runtime/sum_check.h
  // K is cut into segments. Each is summed from zero, and they are added in order.
  int64_t segment = 0;
  int32_t segments = 0;
};

// The rest only decides the speed.
struct Plan {
  Numerics numerics;
  int64_t m_chunk = 0;     // rows of x that are converted at a time, which bounds scratch memory
  int32_t mc = 0;          // a task is an mc x nc tile of y
  int32_t nc = 0;          // a multiple of kPanel
  int32_t kc = 0;          // a multiple of kMaxStrip
  int32_t fused_rows = 0;  // tiles with more rows go through the dequantized buffer
  int32_t prefetch = 0;    // see Target
  kernel::LoopOrder order = kernel::LoopOrder::kVertical;
  bool split_k = false;           // the tiles of a last, partial wave are shared out by segment
  bool split_every_tile = false;  // only for benchmarks: it has no bound on its workspace
  bool streams = false;           // few rows take the streaming kernel, if it serves the weight
  bool streams_to_l1 = false;     // see Target
  int threads = 1;
  int32_t domain_chunk = 0;  // neighbouring tiles that go to one domain; 0 is its whole share
  bool tuned = false;        // it comes from the tuning table
};

inline constexpr int kMaxSegments = 16;

}  // namespace woq

#endif  // WOQ_PLAN_PLAN_H_
