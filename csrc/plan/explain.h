// A plan as text for people.
#ifndef WOQ_PLAN_EXPLAIN_H_
#define WOQ_PLAN_EXPLAIN_H_

#include <string>

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// Each choice has a line, and its reason the indented line after it.
std::string explain_plan(const Problem& problem, const Machine& machine, const Plan& plan);

// The problem and the plan on one line.
std::string summarize_plan(const Problem& problem, const Plan& plan);

}  // namespace woq

#endif  // WOQ_PLAN_EXPLAIN_H_
