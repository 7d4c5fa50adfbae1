#include "host/host.h"

#include <unistd.h>
#include <woq/linear.h>

#include <cstdio>
#include <iterator>
#include <sstream>

#include "base/registry.h"
#include "host/cpu_features.h"
#include "host/topology.h"
#include "host/tuning_file.h"
#include "tables.h"

namespace woq {
namespace {

// What the CPU itself says, for where /sys is not mounted.
Machine caches_from_libc() {
  Machine machine;
#ifdef _SC_LEVEL1_DCACHE_SIZE
  if (const int64_t size = sysconf(_SC_LEVEL1_DCACHE_SIZE); size > 0) machine.l1_bytes = size;
  if (const int64_t size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0) machine.l2_bytes = size;
#endif
  return machine;
}

struct Host {
  Host() {
    if (!tuning.warning.empty()) {
      static_cast<void>(std::fprintf(stderr, "woqgemm: warning: %s\n", tuning.warning.c_str()));
    }
    topology.machine.isas = features.isas;
    topology.machine.target = features.target;
    topology.machine.tuning = tuning.table;
  }

  CpuFeatures features = detect_cpu_features();
  Topology topology = read_topology("", allowed_cpus(), caches_from_libc());
  std::string path = tuning_path();
  TuningFile tuning = read_tuning_file(path, features.model);
};

// Never destroyed, since other threads may still be multiplying while the process exits.
const Host& host() {
  static const Host* const found = new Host;
  return *found;
}

}  // namespace

const Topology& host_topology() { return host().topology; }
const Machine& host_machine() { return host().topology.machine; }
const char* host_cpu_model() { return host().features.model.c_str(); }

const kernel::DataStages& data_stages(const Machine& machine) {
  for (size_t i = std::size(kIsaNames) - 1; i > 0; --i) {
    const auto isa = static_cast<Isa>(i);
    if (machine.has(isa) && built_data_stages(isa) != nullptr) return *built_data_stages(isa);
  }
  return *built_data_stages(Isa::kPortable);
}

std::string describe_machine() {
  const Topology& topology = host_topology();
  const Machine& machine = host_machine();
  std::ostringstream text;
  text << "cpu: " << host_cpu_model() << "\ntarget: " << machine.target.name
       << (machine.target.measured ? ", measured" : ", derived")
       << "\nusable cpus: " << machine.cpus;
  if (machine.cpus < topology.allowed_cpus) {
    text << " of " << topology.allowed_cpus << ", by the cgroup's quota";
  }
  text << "\nSMT siblings: " << machine.smt_siblings << "\nefficiency cpus: " << machine.slow_cpus
       << "\nL1: " << (machine.l1_bytes >> 10) << " KiB\nL2: " << (machine.l2_bytes >> 10)
       << " KiB\nL3: " << (machine.l3_bytes >> 10) << " KiB\ncache domains: " << machine.domains
       << "\nNUMA nodes: " << machine.nodes
       << "\ntuned plans: " << (machine.tuning != nullptr ? machine.tuning->plans.size() : 0)
       << " in " << (host().path.empty() ? "no table: set WOQGEMM_CACHE_DIR" : host().path) << '\n'
       << host().features.report;
  return text.str();
}

}  // namespace woq
