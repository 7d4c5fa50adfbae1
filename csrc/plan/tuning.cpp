#include "plan/tuning.h"

#include <algorithm>

#include "plan/blocking.h"
#include "plan/numerics.h"
#include "plan/sharing.h"

namespace woq {
namespace {

constexpr int32_t kMaxKc = 8192;

}  // namespace

bool operator==(const Choices& a, const Choices& b) {
  const auto fields = [](const Choices& c) {
    return std::tie(c.engine, c.mc, c.nc, c.kc, c.fused, c.order, c.split_k, c.threads,
                    c.domain_chunk, c.prefetch, c.streams);
  };
  return fields(a) == fields(b);
}

Choices choices_of(const Plan& plan) {
  return {plan.numerics.engine,       plan.mc,       plan.nc,      plan.kc,
          plan.mc <= plan.fused_rows, plan.order,    plan.split_k, plan.threads,
          plan.domain_chunk,          plan.prefetch, plan.streams};
}

bool is_in_range(const Choices& choices) {
  const auto fits = [](int32_t size, int32_t unit, int32_t most) {
    return size >= unit && size <= most && size % unit == 0;
  };
  return fits(choices.mc, 1, kMaxTileSide) && fits(choices.nc, kernel::kPanel, kMaxTileSide) &&
         fits(choices.kc, kernel::kMaxStrip, kMaxKc) && choices.threads >= 1 &&
         choices.domain_chunk >= 0;
}

std::optional<Plan> plan_from(const Choices& choices, const Problem& problem,
                              const Machine& machine) {
  if (!is_in_range(choices) || !can_serve(*choices.engine, problem, machine)) return std::nullopt;
  Plan plan = block_for_caches(problem, numerics_for(problem, *choices.engine), machine);
  plan.mc = choices.mc;
  plan.nc = choices.nc;
  plan.kc = choices.kc;
  plan.fused_rows = choices.fused ? plan.mc : std::min(plan.fused_rows, plan.mc - 1);
  plan.order = choices.order;
  plan.split_k = choices.split_k;
  plan.threads = std::min(choices.threads, available_threads(problem, machine));
  plan.domain_chunk = choices.domain_chunk;
  if (choices.prefetch != 0) plan.prefetch = choices.prefetch;
  plan.streams = choices.streams.value_or(plan.streams) && may_stream(problem, plan.numerics);
  plan.tuned = true;
  return plan;
}

const Choices* TuningTable::find(const Problem& problem, int threads,
                                 const Engine& default_engine) const {
  if (problem.storage != Storage::kPacked) return nullptr;
  const auto found = plans.find({threads, problem.format, problem.group_size, problem.m, problem.n,
                                 problem.depth, &default_engine});
  return found != plans.end() ? &found->second : nullptr;
}

double TuningTable::peak_of(const Engine& engine) const {
  const auto found = peaks.find(&engine);
  return found != peaks.end() ? found->second : 0;
}

}  // namespace woq
