#include "base/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdio>

namespace woq {
AllocationFailure::AllocationFailure(double bytes, const char* purpose) {
  static_cast<void>(std::snprintf(message_, sizeof(message_),
                                  "out of memory: woqgemm could not allocate %.0f bytes%s", bytes,
                                  purpose));
}

Allocation allocate(size_t size, bool huge_pages) {
  void* data = nullptr;
  const size_t alignment = huge_pages && size >= kHugePage ? kHugePage : 64;
  if (posix_memalign(&data, alignment, size == 0 ? 1 : size) != 0) {
    throw AllocationFailure(static_cast<double>(size));
  }
  if (huge_pages) advise_huge_pages(data, size);
  return Allocation(static_cast<std::byte*>(data));
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (size < skipped + kHugePage) return;
  madvise(static_cast<std::byte*>(data) + skipped, (size - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

std::byte* Arena::reserve(size_t size) {
  if (size > size_) {
    bytes_.reset();
    size_ = 0;
    bytes_ = allocate(size, huge_pages_);
    size_ = size;
  }
  return bytes_.get();
}

}  // namespace woq
