// Checks, plans and runs a job.
#ifndef WOQ_RUNTIME_RUN_H_
#define WOQ_RUNTIME_RUN_H_

#include "runtime/job.h"

namespace woq {

// A job that shares x takes one parallel region, and nothing is written if it throws. Any other
// runs a weight at a time, with the planner's plans.
void run(const Job& job);

}  // namespace woq

#endif  // WOQ_RUNTIME_RUN_H_
