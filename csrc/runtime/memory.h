// Aligned memory, for packed weights and for scratch.
#ifndef WOQ_RUNTIME_MEMORY_H_
#define WOQ_RUNTIME_MEMORY_H_

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <vector>

namespace woq {

struct Free {
  void operator()(std::byte* bytes) const { std::free(bytes); }  // NOLINT(*-no-malloc)
};
using Allocation = std::unique_ptr<std::byte, Free>;

// At least 64-byte aligned. Failure is a std::bad_alloc that gives the size.
Allocation allocate(size_t size, bool huge_pages);

// Takes effect on pages that have not been touched yet. Streaming weights through 4 KiB pages
// costs a TLB miss, and a restart of the hardware prefetcher, every 64 lines.
void advise_huge_pages(void* data, size_t size);

// Cuts memory into a run of whole pages for each NUMA node, as the schedule cuts the columns of a
// weight: run i is from cuts[i] to cuts[i + 1] bytes. There are no cuts where it would not pay.
std::vector<size_t> node_cuts(const void* data, size_t size, size_t nodes);

// Asks that each run lie on its node, unless the process has a memory policy of its own. It is a
// hint: where the OS refuses, the pages stay where they are first touched.
void place_on_nodes(void* data, size_t size, const std::vector<int>& nodes);

// Memory that is kept between calls, and grows to the largest request.
class Arena {
 public:
  explicit Arena(bool huge_pages) : huge_pages_(huge_pages) {}

  std::byte* reserve(size_t size);
  size_t size() const { return size_; }

 private:
  Allocation bytes_;
  size_t size_ = 0;
  bool huge_pages_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_MEMORY_H_
