// Sizes the blocks of the outer loops to the caches.
#ifndef WOQ_PLAN_BLOCKING_H_
#define WOQ_PLAN_BLOCKING_H_

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// The plan that is best for one thread.
Plan block_for_caches(const Problem& problem, const Numerics& numerics, const Machine& machine);

}  // namespace woq

#endif  // WOQ_PLAN_BLOCKING_H_
