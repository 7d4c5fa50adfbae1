// What is fixed for the whole of a job, once it is planned.
#ifndef WOQ_RUNTIME_SETUP_H_
#define WOQ_RUNTIME_SETUP_H_

#include <algorithm>

#include "data_contract.h"
#include "runtime/job.h"

namespace woq {

struct Setup {
  const Job& job;
  const Problem& problem;
  const Plan& plan;
  const kernel::DataStages& data;
  kernel::MultiplyStages stages;

  int64_t segment_start(int segment) const { return segment * plan.numerics.segment; }

  int32_t segment_depth(int segment) const {
    return static_cast<int32_t>(
        std::min(plan.numerics.segment, problem.depth - segment_start(segment)));
  }
};

inline kernel::GroupTile advance(kernel::GroupTile groups, int64_t floats) {
  groups.scales += floats;
  if (groups.zeros != nullptr) groups.zeros += floats;
  if (groups.offsets != nullptr) groups.offsets += floats;
  return groups;
}

// The library's stages for the plan's engine, with generated ones in their place where they fit.
kernel::MultiplyStages stages_for(const Job& job, const Problem& problem, const Plan& plan);

}  // namespace woq

#endif  // WOQ_RUNTIME_SETUP_H_
