#include <sstream>

#include "plan/planner.h"
#include "tables.h"

namespace woq {

std::string summarize_plan(const Problem& problem, const Plan& plan) {
  const Engine& engine = *plan.numerics.engine;
  std::ostringstream line;
  line << kFormats[static_cast<int>(problem.format)].name << " M=" << problem.m
       << " N=" << problem.n << " K=" << problem.depth << ' ' << name_of(engine.isa) << ' '
       << name_of(engine.arithmetic) << (plan.mc <= plan.fused_rows ? " fused" : " buffer")
       << " Mc=" << plan.mc << " Nc=" << plan.nc << " Kc=" << plan.kc
       << (plan.split_k ? " split-K" : "") << " threads=" << plan.threads;
  return line.str();
}

std::string explain_plan(const Problem& problem, const Machine& machine, const Plan& plan) {
  const Engine& engine = *plan.numerics.engine;
  std::ostringstream text;
  text << "engine: " << name_of(engine.isa) << ' ' << name_of(engine.arithmetic)
       << "\n  the fastest that this CPU has and the precision permits\n"
       << "plan: " << summarize_plan(problem, plan) << "\n  for " << (machine.l1_bytes >> 10)
       << " KiB of L1 and " << (machine.l2_bytes >> 10) << " KiB of L2\n";
  return text.str();
}

}  // namespace woq
