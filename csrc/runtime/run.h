// Checks, plans and runs a job.
#ifndef WOQ_RUNTIME_RUN_H_
#define WOQ_RUNTIME_RUN_H_

#include "runtime/job.h"

namespace woq {

// A job that shares x takes one parallel region, and nothing is written if it throws. In any other
// each layer gets the planner's plan, and up to four that take all the rows share a region.
void run(const Job& job);

}  // namespace woq

#endif  // WOQ_RUNTIME_RUN_H_
