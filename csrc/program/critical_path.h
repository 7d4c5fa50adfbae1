// What programs would take on a described machine. It is a model, as plan/simulation.h is: it knows
// nothing of contention for memory.
#ifndef WOQ_PROGRAM_CRITICAL_PATH_H_
#define WOQ_PROGRAM_CRITICAL_PATH_H_

#include "plan/machine.h"
#include "program/executor.h"

namespace woq::program {

struct ModelledStep {
  int kind;       // its place in kStepNames
  int threads;    // that share it
  double cycles;  // until the last of them is done
};

// The calls' weights and masks are read, but nothing is run.
std::vector<ModelledStep> model_steps(const std::vector<Call>& calls, const Machine& machine,
                                      int threads);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_CRITICAL_PATH_H_
