// The machine that is running, found once.
#ifndef WOQ_RUNTIME_HOST_H_
#define WOQ_RUNTIME_HOST_H_

#include "data_contract.h"
#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

struct Topology;

const Machine& host_machine();
const Topology& host_topology();

// The name under which the tuning table knows this CPU.
const char* host_cpu_model();

// make_plan(problem, host_machine()), which the calling thread remembers.
Plan host_plan(const Problem& problem);

// Those of the machine's widest instruction set.
const kernel::DataStages& data_stages(const Machine& machine);

}  // namespace woq

#endif  // WOQ_RUNTIME_HOST_H_
