// Replays a Schedule, stealing included, with the cost model for a clock. It is a model: it knows
// nothing of contention for memory, of clock speeds or of the time that threads take to wake.
#ifndef WOQ_PLAN_SIMULATION_H_
#define WOQ_PLAN_SIMULATION_H_

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

struct Simulation {
  double cycles = 0;        // until the last thread is done
  double balance = 1;       // the part of that time for which the plan's threads work
  double domain_bytes = 0;  // distinct bytes of weights and of x that a domain reads, on average
  double remote_share = 0;  // of the weights that are read, the part that is on another node
};

// Of the first chunk of rows. Workers from the last down are on slow CPUs, at half speed.
Simulation simulate(const Problem& problem, const Machine& machine, const Plan& plan);

}  // namespace woq

#endif  // WOQ_PLAN_SIMULATION_H_
