// For runs of memory that are too short for the hardware to find. By default they go to L1: the
// passes that read them have no other work with which to hide a miss.
#ifndef WOQ_RUNTIME_PREFETCH_H_
#define WOQ_RUNTIME_PREFETCH_H_

#include <cstddef>
#include <cstdint>

#include "contract.h"

namespace woq {

// A hint may point past the end of its array, which pointer arithmetic may not.
template <bool kToL1 = true>
void prefetch_bytes(const std::byte* base, int64_t offset, int64_t bytes) {
  const intptr_t first = reinterpret_cast<intptr_t>(base) + offset;
  for (intptr_t at = first; at < first + bytes; at += kernel::kLineBytes) {
    const auto* line = reinterpret_cast<const void*>(at);  // NOLINT(*-no-int-to-ptr)
    __builtin_prefetch(line, 0, kToL1 ? 3 : 2);
  }
  asm volatile("");  // GCC drops calls to a function that does nothing but prefetch
}

}  // namespace woq

#endif  // WOQ_RUNTIME_PREFETCH_H_
