#include "plan/planner.h"

#include <algorithm>

#include "plan/blocking.h"
#include "plan/numerics.h"
#include "plan/rounding.h"
#include "tables.h"

namespace woq {
namespace {

// Waking a thread and meeting it at a barrier takes about a microsecond.
constexpr double kCyclesPerThread = 6000;

void share_among_threads(const Problem& problem, const Machine& machine, Plan& plan) {
  const Engine& engine = *plan.numerics.engine;
  const double cycles = static_cast<double>(problem.n) * static_cast<double>(problem.depth) *
                        (static_cast<double>(problem.m) + 1) / engine.products_per_cycle;
  const int most = std::max(std::min(problem.threads, machine.cpus), 1);
  plan.threads = static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, most));
  if (plan.threads == 1) return;
  const int64_t row_blocks = ceil_div(std::min(problem.m, plan.m_chunk), plan.mc);
  const auto tiles = [&] { return row_blocks * ceil_div(problem.n, plan.nc); };
  while (tiles() < int64_t{4} * plan.threads && plan.nc > engine.nr) {
    plan.nc = static_cast<int32_t>(round_up(plan.nc / 2, engine.nr));
  }
  plan.split_k = plan.numerics.segments > 1 && tiles() < int64_t{4} * plan.threads;
}

Plan plan_with(const Engine& engine, const Problem& problem, const Machine& machine) {
  Plan plan = block_for_caches(problem, numerics_for(problem, engine), machine);
  share_among_threads(problem, machine, plan);
  return plan;
}

}  // namespace

Plan make_plan(const Problem& problem, const Machine& machine) {
  return plan_with(choose_engine(problem, machine), problem, machine);
}

std::vector<Plan> candidate_plans(const Problem& problem, const Machine& machine) {
  const Plan best = make_plan(problem, machine);
  std::vector<Plan> plans{best};
  const auto vary = [&](auto change) { change(plans.emplace_back(best)); };
  vary([](Plan& plan) { plan.nc *= 2; });
  vary([](Plan& plan) { plan.kc = kernel::kMaxBlock; });
  vary([](Plan& plan) { plan.mc = plan.numerics.engine->mr; });
  vary([](Plan& plan) { plan.fused_rows = plan.mc <= plan.fused_rows ? 0 : plan.mc; });
  vary([](Plan& plan) { plan.order = kernel::LoopOrder::kHorizontal; });
  vary([](Plan& plan) { plan.split_k = !plan.split_k; });
  for (const Engine& engine : kEngines) {
    if (!problem.batch_invariant && &engine != best.numerics.engine &&
        can_serve(engine, problem, machine)) {
      plans.push_back(plan_with(engine, problem, machine));
    }
  }
  return plans;
}

}  // namespace woq
