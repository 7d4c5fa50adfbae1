// Plans for the running machine, remembered.
#ifndef WOQ_RUNTIME_PLAN_CACHE_H_
#define WOQ_RUNTIME_PLAN_CACHE_H_

#include "plan/plan.h"

namespace woq {

// make_plan(problem, host_machine()), which the calling thread remembers.
Plan host_plan(const Problem& problem);

}  // namespace woq

#endif  // WOQ_RUNTIME_PLAN_CACHE_H_
