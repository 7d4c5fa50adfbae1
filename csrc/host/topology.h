// The CPUs that the process may use, their caches and its quota, as Linux describes them. hwloc
// would be a dependency of a library that builds with a compiler alone, and it reads no CPU quota.
#ifndef WOQ_HOST_TOPOLOGY_H_
#define WOQ_HOST_TOPOLOGY_H_

#include <string>
#include <vector>

#include "plan/machine.h"

namespace woq {

struct Topology {
  Machine machine;                 // all but its instruction sets and its tuning
  std::vector<int> domain_of_cpu;  // by the OS's number; domains go in the order of their nodes
  std::vector<int> nodes;          // the OS's numbers
  int allowed_cpus = 1;
  int quota = 0;  // of the cgroup in CPUs, rounded up; 0 is none
};

// Reads `root`/sys and `root`/proc. What is missing or absurd there keeps its value in `defaults`.
Topology read_topology(const std::string& root, const std::vector<int>& cpus,
                       const Machine& defaults = {});

// The CPUs on which OpenMP's threads may run, in order.
std::vector<int> allowed_cpus();

// The domain in which the calling thread is running.
int current_domain(const Topology& topology);

}  // namespace woq

#endif  // WOQ_HOST_TOPOLOGY_H_
