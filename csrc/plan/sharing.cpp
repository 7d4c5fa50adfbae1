#include "plan/sharing.h"

#include <algorithm>

#include "plan/cost.h"
#include "plan/planner.h"
#include "plan/rounding.h"
#include "plan/schedule.h"

namespace woq {
namespace {

// Opening and closing a region of spinning threads takes about a microsecond, and longer the more
// the pool has. Two threads halve the work, so it must be over twice that.
constexpr double kRegionCycles = 3500;
constexpr double kRegionCyclesPerThread = 100;
// A further thread must get more work than it costs to fetch x and the queue from other cores.
constexpr double kCyclesPerThread = 4000;
// An SMT sibling adds about a tenth of a core to a kernel that already fills the vector units.
constexpr double kCyclesPerSibling = 10 * kCyclesPerThread;

// A plan that is this near the ideal is not worth a search.
constexpr double kGoodEnough = 1.02;

// The plan's last wave may leave threads out and end no later.
void drop_idle_threads(const Problem& problem, const Machine& machine, Plan& plan) {
  const TileGrid grid(problem, plan);
  const int64_t tasks = grid.count() * (plan.split_k ? plan.numerics.segments : 1);
  Plan fewer = plan;
  fewer.threads = static_cast<int>(ceil_div(tasks, ceil_div(tasks, plan.threads)));
  fewer.split_k = plan.split_k && count_split_tiles(fewer, grid.count(), grid.sum_bytes) > 0;
  // Where cores differ, the fast ones need the spare tasks' company to make up for the slow.
  const bool even_cores = machine.slow_cpus == 0;
  if (tasks < plan.threads || (even_cores && finish_cycles(problem, machine, fewer) <=
                                                 finish_cycles(problem, machine, plan))) {
    plan = fewer;
  }
}

}  // namespace

int affordable_threads(const Problem& problem, const Machine& machine, const Plan& plan) {
  const int most = available_threads(problem, machine);
  if (most == 1 || problem.m == 0 || problem.n == 0) return 1;
  Plan serial = plan;
  serial.threads = 1;
  const double cycles =
      ideal_cycles(problem, serial) + convert_cycles(problem, std::min(problem.m, plan.m_chunk));
  if (cycles < 2 * (kRegionCycles + kRegionCyclesPerThread * most)) return 1;
  const double cores = std::max(machine.cpus - machine.smt_siblings, 1);
  const double paid =
      std::min(cycles / kCyclesPerThread, std::max(cores, cycles / kCyclesPerSibling));
  return static_cast<int>(std::clamp<double>(paid, 1, most));
}

Plan share_among_threads(const Problem& problem, const Machine& machine, Plan plan) {
  plan.threads = affordable_threads(problem, machine, plan);
  if (plan.threads == 1) return plan;

  Plan best = plan;
  double least = finish_cycles(problem, machine, plan);
  const double enough = kGoodEnough * ideal_cycles(problem, plan);
  const auto consider = [&](const Plan& other) {
    const double cycles =
        finish_cycles(problem, machine, other) * (other.split_k ? 1 + kLeastSplitGain : 1);
    if (cycles < least) {
      least = cycles;
      best = other;
    }
  };

  // Tiles only shrink, so they still fit the caches.
  const Engine& engine = *plan.numerics.engine;
  const TileGrid grid(problem, plan);
  Plan other = plan;
  for (const int parts : {1, 2, 3, 4, 6, 8}) {
    if (parts > 1) {
      const int64_t mc = round_up(ceil_div(grid.rows, grid.row_blocks * parts), engine.mr);
      if (mc >= other.mc || mc <= plan.fused_rows) continue;
      other.mc = static_cast<int32_t>(mc);
    }
    for (other.nc = plan.nc; other.nc > 0 && least > enough; other.nc -= kernel::kPanel) {
      other.split_k = false;
      consider(other);
      other.split_k = true;
      if (plan.numerics.segments > 1) consider(other);
    }
  }
  drop_idle_threads(problem, machine, best);
  return best;
}

}  // namespace woq
