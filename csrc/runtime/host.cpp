#include "runtime/host.h"

#include <omp.h>
#include <unistd.h>
#include <woq/linear.h>

#include <iterator>
#include <sstream>

#include "runtime/cpu_features.h"
#include "runtime/registry.h"
#include "tables.h"

namespace woq {
namespace {

const CpuFeatures& cpu_features() {
  static const CpuFeatures features = detect_cpu_features();
  return features;
}

Machine detect_machine() {
  Machine machine;
  machine.isas = cpu_features().isas;
  machine.cpus = omp_get_num_procs();
#ifdef _SC_LEVEL1_DCACHE_SIZE
  if (const int64_t size = sysconf(_SC_LEVEL1_DCACHE_SIZE); size > 0) machine.l1_bytes = size;
  if (const int64_t size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0) machine.l2_bytes = size;
#endif
  return machine;
}

}  // namespace

const Machine& host_machine() {
  static const Machine machine = detect_machine();
  return machine;
}

const kernel::DataStages& data_stages(const Machine& machine) {
  for (size_t i = std::size(kIsaNames) - 1; i > 0; --i) {
    const auto isa = static_cast<Isa>(i);
    if (machine.has(isa) && built_data_stages(isa) != nullptr) return *built_data_stages(isa);
  }
  return *built_data_stages(Isa::kPortable);
}

std::string describe_machine() {
  const Machine& machine = host_machine();
  std::ostringstream text;
  text << "cpu: " << cpu_features().model << "\nusable cpus: " << machine.cpus
       << "\nL1: " << (machine.l1_bytes >> 10) << " KiB\nL2: " << (machine.l2_bytes >> 10)
       << " KiB\n"
       << cpu_features().report;
  return text.str();
}

}  // namespace woq
