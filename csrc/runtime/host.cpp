#include "runtime/host.h"

#include <unistd.h>
#include <woq/linear.h>

#include <cstdio>
#include <iterator>
#include <sstream>

#include "plan/planner.h"
#include "runtime/cpu_features.h"
#include "runtime/registry.h"
#include "runtime/topology.h"
#include "runtime/tuning_file.h"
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
    topology.machine.fast_bf16_dot = features.fast_bf16_dot;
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

// A model poses a few dozen problems over and over, and a search for one takes microseconds.
class RecentPlans {
 public:
  const Plan& operator[](const Problem& problem) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    uint64_t hash = 0;
    for (const int64_t size : {problem.m, problem.n, problem.depth}) {
      hash = (hash ^ static_cast<uint64_t>(size)) * kGoldenRatio;
    }
    Entry(&set)[kWays] = entries_[hash >> (64 - kSetBits)];
    for (const Entry& entry : set) {
      if (entry.problem.fields() == problem.fields() && entry.plan.numerics.engine != nullptr) {
        return entry.plan;
      }
    }
    Entry& replaced = set[misses_++ % kWays];
    replaced = {problem, make_plan(problem, host_machine())};
    return replaced.plan;
  }

 private:
  static constexpr int kSetBits = 4;
  static constexpr int kWays = 5;

  struct Entry {
    Problem problem;
    Plan plan;
  };

  Entry entries_[1 << kSetBits][kWays];
  unsigned misses_ = 0;
};

}  // namespace

const Topology& host_topology() { return host().topology; }
const Machine& host_machine() { return host().topology.machine; }
const char* host_cpu_model() { return host().features.model.c_str(); }

Plan host_plan(const Problem& problem) {
  // On the heap, or each thread of the process would carry one.
  thread_local const auto recent = std::make_unique<RecentPlans>();
  return (*recent)[problem];
}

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
  text << "cpu: " << host_cpu_model() << "\nusable cpus: " << machine.cpus;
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
