#include "plan/blocking.h"

#include <algorithm>

#include "plan/rounding.h"

namespace woq {
namespace {

using kernel::kMaxBlock;
using kernel::kPanel;

// Converted x is read once for each column block, so it should stay in the last cache.
constexpr int64_t kConvertedBytes = int64_t{8} << 20;

// The size of the fewest equal parts of `total` that are at most about `most`, in whole units.
int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  const int64_t units = std::max<int64_t>(ceil_div(total, unit), 1);
  return ceil_div(units, ceil_div(units, std::max<int64_t>(most / unit, 1))) * unit;
}

}  // namespace

Plan block_for_caches(const Problem& problem, const Numerics& numerics, const Machine& machine) {
  const Engine& engine = *numerics.engine;
  const int64_t value_bytes = engine.value_bytes;
  Plan plan;
  plan.numerics = numerics;
  plan.fused_rows = engine.register_rows;

  // The dequantized Kc x Nr tile takes half of L1; the rows of A pass through the other half.
  const int64_t kc =
      even_part(numerics.segment, machine.l1_bytes / 2 / (engine.nr * value_bytes), kMaxBlock);
  plan.kc = static_cast<int32_t>(kc);

  if (problem.m <= plan.fused_rows) {
    plan.m_chunk = plan.mc = static_cast<int32_t>(std::max<int64_t>(problem.m, 1));
    plan.nc = engine.register_nr;
    plan.kc = static_cast<int32_t>(problem.m <= 4 ? numerics.segment : 256);
    return plan;
  }

  const int64_t row_bytes = std::max<int64_t>(problem.depth * value_bytes, 1);
  plan.m_chunk = even_part(problem.m, kConvertedBytes / row_bytes, engine.mr);
  // A quarter of L2 each for the Mc x Kc block of A and for the two Mc x Nc tiles of C: a
  // segment's sums and the total. The rest is for codes on their way, and for a sibling thread.
  const int64_t quarter = machine.l2_bytes / 4;
  const int64_t mc = even_part(
      plan.m_chunk, std::min<int64_t>(quarter / (kc * value_bytes) + engine.mr, 512), engine.mr);
  plan.mc = static_cast<int32_t>(mc);
  plan.nc = static_cast<int32_t>(
      even_part(problem.n, std::min<int64_t>(quarter / (4 * mc) + kPanel, 256), engine.nr));
  return plan;
}

}  // namespace woq
