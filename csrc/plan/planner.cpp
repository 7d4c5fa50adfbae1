#include "plan/planner.h"

#include <algorithm>

#include "base/rounding.h"
#include "plan/blocking.h"
#include "plan/cost.h"
#include "plan/numerics.h"
#include "plan/sharing.h"
#include "plan/tuning.h"
#include "tables.h"

namespace woq {
namespace {

using kernel::kMaxStrip;
using kernel::kPanel;

// A kernel sustains a different part of each engine's peak, so a small lead proves nothing.
constexpr double kClearLead = 1.25;

// The built-in ranking's choice, unless another vector engine's measured peak is clearly higher.
// The peak of AMX says little: decoding and scaling set its pace.
const Engine& rank_engines(const Problem& problem, const Machine& machine) {
  const Engine* best = &choose_engine(problem, machine);
  if (machine.tuning == nullptr || best->uses_tiles()) return *best;
  double to_beat = kClearLead * machine.tuning->peak_of(*best);
  for (const Engine& engine : kEngines) {
    const double peak = machine.tuning->peak_of(engine);
    if (to_beat > 0 && peak > to_beat && !engine.uses_tiles() &&
        problem.mean_rows() >= least_rows(engine, problem, machine) &&
        can_serve(engine, problem, machine)) {
      best = &engine;
      to_beat = peak;
    }
  }
  return *best;
}

Plan plan_with(const Engine& engine, const Problem& problem, const Machine& machine) {
  return share_among_threads(problem, machine,
                             block_for_caches(problem, numerics_for(problem, engine), machine));
}

int32_t half_of(int32_t size, int32_t unit) {
  return static_cast<int32_t>(round_up(ceil_div(size, 2), unit));
}

}  // namespace

Plan default_plan(const Problem& problem, const Machine& machine) {
  return plan_with(rank_engines(problem, machine), problem, machine);
}

Plan make_plan(const Problem& problem, const Machine& machine) {
  const Engine& engine = rank_engines(problem, machine);
  if (machine.tuning != nullptr) {
    const Choices* choices =
        machine.tuning->find(problem, available_threads(problem, machine), engine);
    // Another engine for some M would give those rows other bits.
    if (choices != nullptr && (!problem.batch_invariant || choices->engine == &engine)) {
      if (const std::optional<Plan> plan = plan_from(*choices, problem, machine)) return *plan;
    }
  }
  return plan_with(engine, problem, machine);
}

std::vector<Plan> candidate_plans(const Problem& problem, const Machine& machine) {
  const Plan first = make_plan(problem, machine);
  std::vector<Plan> plans{first};
  if (problem.m == 0 || problem.n == 0) return plans;
  const auto vary = [&](bool worthwhile, auto change) {
    Plan plan = first;
    plan.tuned = false;
    change(plan);
    const auto same = [&](const Plan& other) { return choices_of(other) == choices_of(plan); };
    if (worthwhile && is_in_range(choices_of(plan)) &&
        std::none_of(plans.begin(), plans.end(), same)) {
      plans.push_back(plan);
    }
  };

  const Engine& engine = *first.numerics.engine;
  const TileGrid grid(problem, first);
  const bool fused = first.mc <= first.fused_rows;
  const int most = available_threads(problem, machine);
  const bool domains = first.threads > 1 && machine.domains > 1;
  const auto column = static_cast<int32_t>(std::min<int64_t>(grid.row_bands, kMaxTileSide));
  vary(first.nc < problem.n, [](Plan& plan) { plan.nc *= 2; });
  vary(true, [](Plan& plan) { plan.nc = half_of(plan.nc, kPanel); });
  const bool takes_kc = engine.max_strip <= kMaxStrip;
  vary(takes_kc && first.kc < first.numerics.segment, [](Plan& plan) { plan.kc *= 2; });
  vary(takes_kc, [](Plan& plan) { plan.kc = half_of(plan.kc, kMaxStrip); });
  vary(first.mc < grid.rows, [](Plan& plan) { plan.mc *= 2; });
  vary(first.mc > engine.mr, [&](Plan& plan) { plan.mc = half_of(plan.mc, engine.mr); });
  // Beyond a few passes over the codes, decoding them once is sure to win.
  vary(!engine.has_own_loops() &&
           (fused || first.mc <= std::max(2 * first.fused_rows, 4 * engine.mr)),
       [&](Plan& plan) { plan.fused_rows = fused ? 0 : plan.mc; });
  vary(first.mc > engine.mr && !engine.folds_to_integers(), [](Plan& plan) {
    const bool vertical = plan.order == kernel::LoopOrder::kVertical;
    plan.order = vertical ? kernel::LoopOrder::kHorizontal : kernel::LoopOrder::kVertical;
  });
  vary(first.threads > 1 && first.numerics.segments > 1 &&
           (grid.count() <= first.threads || grid.count() % first.threads != 0),
       [](Plan& plan) { plan.split_k = !plan.split_k; });
  vary(true, [&](Plan& plan) { plan.threads = std::min(2 * plan.threads, most); });
  // A large problem gains from fewer threads only where many saturate the memory.
  vary(most > 8 || grid.rows * problem.n * problem.depth < (int64_t{1} << 22),
       [](Plan& plan) { plan.threads = half_of(plan.threads, 1); });
  vary(domains, [&](Plan& plan) { plan.domain_chunk = plan.domain_chunk != 0 ? 0 : column; });
  vary(fused && problem.storage == Storage::kPacked && !first.streams,
       [](Plan& plan) { plan.prefetch = plan.prefetch > 512 ? 512 : 16384; });
  vary(domains, [&](Plan& plan) { plan.domain_chunk = 8 * column; });
  for (const Engine& other : kEngines) {
    if (!problem.batch_invariant && &other != &engine && can_serve(other, problem, machine)) {
      plans.push_back(plan_with(other, problem, machine));
    }
  }
  vary(fused && may_stream(problem, first.numerics),
       [](Plan& plan) { plan.streams = !plan.streams; });
  return plans;
}

}  // namespace woq
