// The machine that is running, found once.
#ifndef WOQ_HOST_HOST_H_
#define WOQ_HOST_HOST_H_

#include "data_contract.h"
#include "plan/machine.h"

namespace woq {

struct Topology;

const Machine& host_machine();
const Topology& host_topology();

// The name under which the tuning table knows this CPU.
const char* host_cpu_model();

// Those of the machine's widest instruction set.
const kernel::DataStages& data_stages(const Machine& machine);

}  // namespace woq

#endif  // WOQ_HOST_HOST_H_
