#include "plan/cost.h"

#include <algorithm>

#include "base/rounding.h"
#include "plan/schedule.h"
#include "tables.h"

namespace woq {
namespace {

using kernel::kPanel;

// Round figures whose ratios vary little among CPUs. Those that vary more are in plan/targets.h.
constexpr double kSharedCacheBytesPerCycle = 16;
constexpr double kDecodeCyclesPerWeight = 0.1;  // twice that for a weight that is read in place
constexpr double kConvertCyclesPerValue = 0.6;
constexpr double kCyclesPerRowRun = 100;  // each row of a K x N tile starts a stream anew
constexpr double kCyclesPerSegment = 100;
constexpr double kCyclesPerHandover = 100;  // one miss: those of the other lines overlap it
// Columns that do not fill the kernel's tile run with fewer accumulators, and as one stream where
// a lone row would have had four.
constexpr double kNarrowPenalty = 0.25;
constexpr double kOneStreamPenalty = 0.75;

// Cores never keep step, so the others wait for a part of the last task: a larger part where some
// cores are slower or are shared.
double straggling(const Machine& machine, int threads) {
  if (threads == 1) return 0;
  return machine.slow_cpus > 0 || threads > machine.cpus - machine.smt_siblings ? 0.5 : 0.125;
}

}  // namespace

TileGrid::TileGrid(const Problem& problem, const Plan& plan)
    : rows(std::min(problem.m, plan.m_chunk)),
      row_bands(ceil_div(rows, plan.mc)),
      column_bands(ceil_div(problem.n, plan.nc)),
      sum_bytes(int64_t{4} * plan.mc * (plan.nc + kPanel)) {}

double convert_cycles(const Problem& problem, int64_t rows) {
  return kConvertCyclesPerValue * static_cast<double>(rows) * static_cast<double>(problem.depth);
}

double multiply_cycles(const Problem& problem, const Machine& machine, const Plan& plan,
                       int64_t rows, int64_t cols, int64_t depth) {
  const Engine& engine = *plan.numerics.engine;
  const int64_t width =
      rows <= plan.fused_rows ? engine.register_nr / std::max<int64_t>(rows, 1) : engine.nr;
  const int64_t padded = round_up(cols, kPanel);
  const int64_t narrow = padded % std::max<int64_t>(width / kPanel * kPanel, kPanel);
  const int64_t alone = rows == 1 ? narrow % (int64_t{2} * kPanel) : 0;
  const double columns = static_cast<double>(padded) +
                         kNarrowPenalty * static_cast<double>(narrow) +
                         (kOneStreamPenalty - kNarrowPenalty) * static_cast<double>(alone);

  const double reading = info_of(problem.format).bits / 8.0 / machine.target.memory_bytes_per_cycle;
  const int64_t paid_rows = engine.uses_tiles() ? round_up(rows, kernel::kTileRows) : rows;
  const double computing = static_cast<double>(paid_rows) / engine.products_per_cycle +
                           kDecodeCyclesPerWeight * (problem.storage == Storage::kPacked ? 1 : 2);
  const double reading_x =
      static_cast<double>(rows * engine.value_bytes) / kSharedCacheBytesPerCycle;
  const double restart = problem.storage == Storage::kColumns ? kCyclesPerRowRun : 0;
  return static_cast<double>(depth) *
         (columns * std::max(reading, computing) + reading_x + restart +
          kCyclesPerSegment / static_cast<double>(plan.numerics.segment));
}

double handover_cycles(int64_t rows, int64_t cols) {
  return kCyclesPerHandover + static_cast<double>(4 * rows * cols) / kSharedCacheBytesPerCycle;
}

double finish_cycles(const Problem& problem, const Machine& machine, const Plan& plan) {
  const TileGrid grid(problem, plan);
  const int64_t rows = std::min<int64_t>(plan.mc, grid.rows);
  const int64_t cols = std::min<int64_t>(plan.nc, problem.n);
  const int64_t split = count_split_tiles(plan, grid.count(), grid.sum_bytes);
  const auto waves = [&](int64_t tasks) {
    return static_cast<double>(ceil_div(tasks, plan.threads));
  };
  const double tile = multiply_cycles(problem, machine, plan, rows, cols, problem.depth);
  const double late = straggling(machine, plan.threads);
  const double whole = waves(grid.count() - split) * tile;
  if (split == 0) return whole + late * tile;

  const int segments = plan.numerics.segments;
  const double piece = multiply_cycles(problem, machine, plan, rows, cols, plan.numerics.segment) +
                       handover_cycles(rows, cols);
  return whole + (waves(split * segments) + late) * piece +
         waves(split) * handover_cycles(segments * rows, cols);
}

double ideal_cycles(const Problem& problem, const Machine& machine, const Plan& plan) {
  const int64_t chunk = std::min(problem.m, plan.m_chunk);
  const int64_t rows = std::min<int64_t>(plan.mc, chunk);
  const int64_t cols = std::min<int64_t>(plan.nc, problem.n);
  const double tiles = static_cast<double>(chunk) / static_cast<double>(rows) *
                       static_cast<double>(problem.n) / static_cast<double>(cols);
  return tiles * multiply_cycles(problem, machine, plan, rows, cols, problem.depth) / plan.threads;
}

}  // namespace woq
