// A machine that Python describes, for the planner to plan for.
#ifndef WOQ_TORCH_DESCRIBED_MACHINE_H_
#define WOQ_TORCH_DESCRIBED_MACHINE_H_

#include <string>

#include "plan/machine.h"

namespace woq::ops {

// `json` is in the form that docs/planner.md gives.
Machine described_machine(const std::string& json);

}  // namespace woq::ops

#endif  // WOQ_TORCH_DESCRIBED_MACHINE_H_
