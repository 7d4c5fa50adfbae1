// Fits a plan for one thread to many: how many work, how large their tiles are, and split-K.
#ifndef WOQ_PLAN_SHARING_H_
#define WOQ_PLAN_SHARING_H_

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// Split-K costs memory and traffic that the model may underrate, so it must save this much.
inline constexpr double kLeastSplitGain = 0.03;

// The threads that the caller and the machine both allow.
int available_threads(const Problem& problem, const Machine& machine);

// The most threads that the problem's work pays for.
int affordable_threads(const Problem& problem, const Machine& machine, const Plan& plan);

Plan share_among_threads(const Problem& problem, const Machine& machine, Plan plan);

}  // namespace woq

#endif  // WOQ_PLAN_SHARING_H_
