// The planner: pure functions of a problem and a machine.
#ifndef WOQ_PLAN_PLANNER_H_
#define WOQ_PLAN_PLANNER_H_

#include <vector>

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// The machine's tuned plan if it has one for the problem, and else the cost model's.
Plan make_plan(const Problem& problem, const Machine& machine);

// The cost model's plan.
Plan default_plan(const Problem& problem, const Machine& machine);

// That of make_plan first, then others that are correct and might be faster.
std::vector<Plan> candidate_plans(const Problem& problem, const Machine& machine);

}  // namespace woq

#endif  // WOQ_PLAN_PLANNER_H_
