// Places a packed weight on the NUMA nodes whose threads will read it.
#ifndef WOQ_HOST_NUMA_H_
#define WOQ_HOST_NUMA_H_

#include <cstddef>
#include <vector>

namespace woq {

// Cuts memory into a run of whole pages for each NUMA node, as the schedule cuts the columns of a
// weight: run i is from cuts[i] to cuts[i + 1] bytes. There are no cuts where it would not pay.
std::vector<size_t> node_cuts(const void* data, size_t size, size_t nodes);

// Asks that each run lie on its node, unless the process has a memory policy of its own. It is a
// hint: where the OS refuses, the pages stay where they are first touched.
void place_on_nodes(void* data, size_t size, const std::vector<int>& nodes);

}  // namespace woq

#endif  // WOQ_HOST_NUMA_H_
