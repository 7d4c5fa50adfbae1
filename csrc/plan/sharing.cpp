#include "plan/sharing.h"

#include <algorithm>

#include "base/rounding.h"
#include "plan/cost.h"
#include "plan/schedule.h"
#include "tables.h"

namespace woq {
namespace {

// A larger pool makes a region longer. Two threads halve the work, so it must be over twice that.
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
  // Where cores differ, the waves are not in step, and a thread that is left out may be a fast one.
  const bool even_cores = machine.slow_cpus == 0;
  if (tasks < plan.threads || (even_cores && finish_cycles(problem, machine, fewer) <=
                                                 finish_cycles(problem, machine, plan))) {
    plan = fewer;
  }
}

// A domain that has whole columns of tiles reads all of x. Chunks of 1/g of a column, where g
// divides the domains, leave it 1/g of x and g times the weights. Across nodes that would fetch
// weights from afar, so there each keeps its own run of columns.
int32_t choose_domain_chunk(const Problem& problem, const Machine& machine, const Plan& plan) {
  const int domains = std::min(machine.domains, plan.threads);
  if (domains == 1 || machine.nodes > 1) return 0;
  const TileGrid grid(problem, plan);
  const int64_t x_bits = 8 * grid.rows * plan.numerics.engine->value_bytes;
  const int64_t weight_bits = problem.n * info_of(problem.format).bits;
  const auto bits_read = [&](int g) { return x_bits / g + weight_bits * g / domains; };
  int best = 1;
  for (int g = 2; g <= domains; ++g) {
    if (domains % g == 0 && grid.row_bands % g == 0 && bits_read(g) < bits_read(best)) best = g;
  }
  return best == 1 ? 0 : static_cast<int32_t>(grid.row_bands / best);
}

}  // namespace

int available_threads(const Problem& problem, const Machine& machine) {
  return std::max(std::min(problem.threads, machine.cpus), 1);
}

int affordable_threads(const Problem& problem, const Machine& machine, const Plan& plan) {
  const int most = available_threads(problem, machine);
  if (most == 1 || problem.m == 0 || problem.n == 0) return 1;
  Plan serial = plan;
  serial.threads = 1;
  const double cycles = ideal_cycles(problem, machine, serial) +
                        convert_cycles(problem, std::min(problem.m, plan.m_chunk));
  if (cycles < 2 * (machine.target.region_cycles + kRegionCyclesPerThread * most)) return 1;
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
  const double enough = kGoodEnough * ideal_cycles(problem, machine, plan);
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
      // Vector kernels take any number of rows at nearly full speed, so short bands are made even.
      const int64_t rows = ceil_div(grid.rows, grid.row_bands * parts);
      const bool any_rows = !engine.uses_tiles() && rows >= engine.mr && rows < 8 * engine.mr;
      const int64_t mc =
          any_rows ? rows : round_up(rows, engine.uses_tiles() ? kernel::kTileRows : engine.mr);
      if (mc >= other.mc) continue;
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
  best.domain_chunk = choose_domain_chunk(problem, machine, best);
  return best;
}

}  // namespace woq
