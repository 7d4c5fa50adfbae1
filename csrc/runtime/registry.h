// The stages that were rendered into this build. Each is null if the build lacks it.
#ifndef WOQ_RUNTIME_REGISTRY_H_
#define WOQ_RUNTIME_REGISTRY_H_

#include "data_contract.h"
#include "plan/engine.h"

namespace woq {

const kernel::DataStages* built_data_stages(Isa isa);
const kernel::MultiplyStages* built_multiply_stages(const Engine& engine, Format format);

}  // namespace woq

#endif  // WOQ_RUNTIME_REGISTRY_H_
