// Aligned memory, for packed weights and for scratch.
#ifndef WOQ_BASE_MEMORY_H_
#define WOQ_BASE_MEMORY_H_

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

namespace woq {

inline constexpr size_t kHugePage = size_t{2} << 20;

struct Free {
  void operator()(std::byte* bytes) const { std::free(bytes); }  // NOLINT(*-no-malloc)
};
using Allocation = std::unique_ptr<std::byte, Free>;

class AllocationFailure : public std::bad_alloc {
 public:
  // `purpose` ends the message. A size that is asked for may be beyond any integer.
  explicit AllocationFailure(double bytes, const char* purpose = "");

  const char* what() const noexcept override { return message_; }

 private:
  char message_[192] = {};
};

// At least 64-byte aligned. It throws AllocationFailure.
Allocation allocate(size_t size, bool huge_pages);

// Takes effect on pages that have not been touched yet. Streaming weights through 4 KiB pages
// costs a TLB miss, and a restart of the hardware prefetcher, every 64 lines.
void advise_huge_pages(void* data, size_t size);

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

#endif  // WOQ_BASE_MEMORY_H_
