// Which instruction sets the running CPU, its OS and WOQGEMM_ISA allow. cpuinfo or hwloc would
// be a dependency of a library that builds with a compiler alone, and neither asks Linux for AMX.
#ifndef WOQ_HOST_CPU_FEATURES_H_
#define WOQ_HOST_CPU_FEATURES_H_

#include <cstdint>
#include <string>

#include "plan/targets.h"

namespace woq {

struct CpuFeatures {
  std::string model;
  uint32_t isas = 0;
  Target target = default_target();
  std::string report;  // a line for each instruction set: that it is used, or why it is not
};

// Asks the OS for AMX where the CPU has it. Refuses an unknown WOQGEMM_ISA.
CpuFeatures detect_cpu_features();

}  // namespace woq

#endif  // WOQ_HOST_CPU_FEATURES_H_
