// The machine that is running, found once.
#ifndef WOQ_RUNTIME_HOST_H_
#define WOQ_RUNTIME_HOST_H_

#include "data_contract.h"
#include "plan/machine.h"

namespace woq {

const Machine& host_machine();

// Those of the machine's widest instruction set.
const kernel::DataStages& data_stages(const Machine& machine);

}  // namespace woq

#endif  // WOQ_RUNTIME_HOST_H_
