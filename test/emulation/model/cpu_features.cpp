// Linked in place of the library's: the modelled CPU has every instruction set.
#include "host/cpu_features.h"

#include <iterator>

#include "model/machine.h"
#include "tables.h"

namespace woq {

CpuFeatures detect_cpu_features() {
  model::permit_tile_data(true);
  CpuFeatures features;
  features.model = "the software model";
  features.isas = (1U << std::size(kIsaNames)) - 1;
  features.target.fast_bf16_dot = true;
  for (const char* name : kIsaNames) features.report += std::string(name) + ": yes\n";
  return features;
}

}  // namespace woq
