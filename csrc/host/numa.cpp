#include "host/numa.h"

#include <unistd.h>

#if defined(__linux__)
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#endif

#include <cstdint>

#include "base/memory.h"

namespace woq {

std::vector<size_t> node_cuts(const void* data, size_t size, size_t nodes) {
  // Each run is a mapping of its own, of which Linux allows a process about 65,000.
  constexpr size_t kSmallestRun = size_t{1} << 20;
  if (nodes < 2 || size / nodes < kSmallestRun) return {};
  // Cutting at a huge page keeps it whole, and then misplaces at most an eighth of a run.
  const size_t page =
      size / nodes >= 4 * kHugePage ? kHugePage : static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t first = -reinterpret_cast<uintptr_t>(data) % page;
  const size_t last = first + (size - first) / page * page;
  std::vector<size_t> cuts{first};
  for (size_t i = 1; i < nodes; ++i) {
    cuts.push_back(first + (size / nodes * i - first + page / 2) / page * page);
  }
  cuts.push_back(last);
  return cuts;
}

void place_on_nodes([[maybe_unused]] void* data, [[maybe_unused]] size_t size,
                    [[maybe_unused]] const std::vector<int>& nodes) {
#if defined(__linux__)
  const std::vector<size_t> cuts = node_cuts(data, size, nodes.size());
  int policy = MPOL_DEFAULT;
  if (cuts.empty() || syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) != 0 ||
      policy != MPOL_DEFAULT) {
    return;
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    std::vector<uint64_t> mask(nodes[i] / 64 + 1);
    mask.back() = uint64_t{1} << nodes[i] % 64;
    syscall(SYS_mbind, static_cast<std::byte*>(data) + cuts[i], cuts[i + 1] - cuts[i],
            MPOL_PREFERRED, mask.data(), 64 * mask.size() + 1, MPOL_MF_MOVE);
  }
#endif
}

}  // namespace woq
