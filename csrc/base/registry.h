// The stages that were rendered into this build. Each is null if the build lacks it.
#ifndef WOQ_BASE_REGISTRY_H_
#define WOQ_BASE_REGISTRY_H_

#include "base/engine.h"
#include "data_contract.h"
#include "stream_contract.h"

namespace woq {

const kernel::DataStages* built_data_stages(Isa isa);
const kernel::MultiplyStages* built_multiply_stages(const Engine& engine, Format format);
kernel::StreamKernel built_stream_kernel(const Engine& engine, Format format);

}  // namespace woq

#endif  // WOQ_BASE_REGISTRY_H_
