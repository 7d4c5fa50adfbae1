#include "plan/blocking.h"

#include <algorithm>

#include "base/registry.h"
#include "base/rounding.h"

namespace woq {
namespace {

using kernel::kMaxStrip;
using kernel::kPanel;

// Converted x is read once for each column band, so it should stay in the last cache.
constexpr int64_t kConvertedBytes = int64_t{8} << 20;

// Memory is idle between two tasks of the streaming kernel, so they should not be much smaller.
constexpr int64_t kStreamedTaskBytes = 128 << 10;

constexpr int kRowsInOnePass = 4;  // of the tallest few-row tile

// The size of the fewest equal parts of `total` that are at most about `most`, in whole units.
int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(ceil_div(total, unit), 1);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(most / unit, 1))) * unit;
}

// Tiles multiply faster than L2 delivers both operands, so one of them must stay in L1.
void block_for_tiles(const Problem& problem, const Machine& machine, Plan& plan) {
  const Engine& engine = *plan.numerics.engine;
  const int64_t row_bytes = std::max<int64_t>(problem.depth * engine.value_bytes, 1);
  plan.m_chunk = even_part(problem.m, kConvertedBytes / row_bytes, engine.mr);
  plan.mc = static_cast<int32_t>(even_part(plan.m_chunk, 512, engine.mr));
  const int64_t quarter = machine.l2_bytes / 4;
  const int64_t columns_in_l2 = quarter / (int64_t{4} * plan.mc);
  if (engine.folds_to_integers()) {  // a strip of B stays in L1
    plan.kc = engine.max_strip;
    plan.nc = static_cast<int32_t>(
        even_part(problem.n, std::min<int64_t>(columns_in_l2, 512), engine.nr));
    return;
  }

  // The vertical order's two B buffers take a third of L1. They stay there only if the rest holds
  // all that passes between two uses of one: a tile's codes, and Mc rows of A and of C. With more
  // rows, the horizontal order keeps one row band in two thirds of L1 instead.
  const int64_t third = machine.l1_bytes / 3 / (engine.nr * engine.value_bytes);
  const int64_t short_kc = std::max<int64_t>(third / 2 / kMaxStrip, 1) * kMaxStrip;
  const int64_t live_bytes =
      short_kc * ((2 * engine.nr + plan.mc) * engine.value_bytes + engine.nr) +
      int64_t{4} * plan.mc * engine.nr;
  const bool vertical = plan.mc <= engine.mr || live_bytes <= machine.l1_bytes;
  plan.order = vertical ? kernel::LoopOrder::kVertical : kernel::LoopOrder::kHorizontal;
  const int64_t most_kc = vertical ? short_kc : 2 * third;
  plan.kc = static_cast<int32_t>(even_part(plan.numerics.segment, most_kc, kMaxStrip));
  const int64_t most_nc = std::min<int64_t>(columns_in_l2, vertical ? 128 : 512);
  plan.nc = static_cast<int32_t>(even_part(problem.n, most_nc, engine.nr));
}

// The most rows of x for which decoding a packed weight in registers is the faster.
int fused_rows_of(const Problem& problem, const Engine& engine, const Target& target) {
  if (engine.has_own_loops()) return 0;
  if (engine.isa == Isa::kPortable) return 2;  // its tiles have no more
  if (engine.arithmetic == Arithmetic::kFp32) return target.fused_fp32_rows;
  if (!problem.has_zeros && !problem.has_offsets) return target.fused_rows;
  // The buffer's multiply applies zero points and offsets out of line, so it waits for the fold.
  return std::max(target.fused_rows, target.fold_rows(engine.value_bytes).asymmetric - 1);
}

}  // namespace

bool may_stream(const Problem& problem, const Numerics& numerics) {
  const FormatInfo& format = info_of(problem.format);
  return problem.storage == Storage::kPacked && !problem.reordered && !problem.has_zeros &&
         problem.has_offsets == format.has_strip_offsets() && problem.depth != 0 &&
         problem.depth % kernel::kStreamStep == 0 &&
         (format.block != nullptr || (numerics.strip >= kernel::kStreamStep &&
                                      (problem.group_size & (problem.group_size - 1)) == 0)) &&
         built_stream_kernel(*numerics.engine, problem.format) != nullptr;
}

Plan block_for_caches(const Problem& problem, const Numerics& numerics, const Machine& machine) {
  const Engine& engine = *numerics.engine;
  const int64_t value_bytes = engine.value_bytes;
  Plan plan;
  plan.numerics = numerics;
  const Target& target = machine.target;
  plan.fused_rows = fused_rows_of(problem, engine, target);
  const int bits = info_of(problem.format).bits;
  const bool wide = bits >= 6 && problem.m <= (bits == 8 ? target.wide_rows : 1);
  plan.prefetch = wide ? target.wide_prefetch : target.prefetch;
  plan.streams_to_l1 = target.streams_to_l1;
  if (engine.uses_tiles()) {
    block_for_tiles(problem, machine, plan);
    return plan;
  }
  if (problem.storage != Storage::kPacked && reads_in_place(engine, problem.format))
    plan.fused_rows = kRowsInPlace;

  // The dequantized Kc x Nr tile takes half of L1; the rows of A pass through the other half.
  const int64_t kc =
      even_part(numerics.segment, machine.l1_bytes / 2 / (engine.nr * value_bytes), kMaxStrip);
  plan.kc = static_cast<int32_t>(kc);

  if (problem.m <= plan.fused_rows) {
    plan.m_chunk = plan.mc = static_cast<int32_t>(std::max<int64_t>(problem.m, 1));
    plan.nc = problem.m == 1 && engine.arithmetic != Arithmetic::kFp32
                  ? std::min(engine.register_nr, target.panels * kPanel)
                  : engine.register_nr;
    // Several passes take turns on short pieces, so that memory is read at an even pace.
    const bool one_pass = problem.m <= kRowsInOnePass || problem.storage != Storage::kPacked;
    plan.kc = static_cast<int32_t>(one_pass ? numerics.segment : 2 * kMaxStrip);
    plan.streams = target.streamed_rows != 0 && may_stream(problem, numerics);
    if (plan.streams) {
      const int64_t columns = 8 * kStreamedTaskBytes / (problem.depth * bits);
      plan.nc =
          static_cast<int32_t>(std::clamp<int64_t>(columns / plan.nc, 1, 256 / plan.nc) * plan.nc);
    } else if (problem.storage == Storage::kRows) {
      // Each column is a stream of its own, so tiles are narrow unless x's share would dominate.
      plan.nc = reads_in_place(engine, problem.format) && problem.m > 2 ? 4 * kPanel : kPanel;
    } else if (problem.storage == Storage::kColumns) {
      // A row of the weight is a stream. The tile is as long a run of it as L1 can sum, or as L2
      // can pack.
      const int64_t most = reads_in_place(engine, problem.format)
                               ? machine.l1_bytes / 8
                               : machine.l2_bytes / 2 / numerics.segment;
      plan.nc = static_cast<int32_t>(even_part(problem.n, most, 4 * kPanel));
    }
    return plan;
  }

  const int64_t row_bytes = std::max<int64_t>(problem.depth * value_bytes, 1);
  plan.m_chunk = even_part(problem.m, round_up(kConvertedBytes / row_bytes, engine.mr), engine.mr);
  // A quarter of L2 each for the Mc x Kc piece of A and for the two Mc x Nc tiles of C: a
  // segment's sums and the total. The rest is for codes on their way, and for a sibling thread.
  const int64_t quarter = machine.l2_bytes / 4;
  const int64_t mc = even_part(
      plan.m_chunk, round_up(std::min<int64_t>(quarter / (kc * value_bytes), 512), engine.mr),
      engine.mr);
  plan.mc = static_cast<int32_t>(mc);
  plan.nc = static_cast<int32_t>(even_part(
      problem.n, std::min<int64_t>(quarter / (4 * mc) + kPanel, target.tile_columns), engine.nr));
  return plan;
}

}  // namespace woq
