// A machine as the planner sees it. It need not be the one that is running.
#ifndef WOQ_PLAN_MACHINE_H_
#define WOQ_PLAN_MACHINE_H_

#include <cstdint>
#include <memory>

#include "base/engine.h"
#include "plan/targets.h"

namespace woq {

struct TuningTable;

// The default sizes are small enough for any recent CPU: they stand where the OS reports none.
struct Machine {
  uint32_t isas = bit_of(Isa::kPortable);  // those that may be used
  int64_t l1_bytes = int64_t{32} << 10;    // data cache of a core
  int64_t l2_bytes = int64_t{512} << 10;
  int64_t l3_bytes = int64_t{8} << 20;  // of one domain
  int cpus = 1;                         // that this process may use at once
  int smt_siblings = 0;                 // CPUs beyond the first of each core
  int slow_cpus = 0;                    // those on efficiency cores
  int domains = 1;                      // groups of CPUs that share an L3 cache and a NUMA node
  int nodes = 1;                        // each has an equal run of the domains
  Target target = default_target();

  std::shared_ptr<const TuningTable> tuning;  // what was measured on it, or null

  bool has(Isa isa) const { return (isas & bit_of(isa)) != 0; }
};

}  // namespace woq

#endif  // WOQ_PLAN_MACHINE_H_
