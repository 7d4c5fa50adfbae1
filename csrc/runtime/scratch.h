// Lays out scratch memory before a parallel region starts, so that nothing inside one allocates.
#ifndef WOQ_RUNTIME_SCRATCH_H_
#define WOQ_RUNTIME_SCRATCH_H_

#include <cstddef>
#include <cstdint>

#include "base/rounding.h"
#include "contract.h"

namespace woq {

// An array at a fixed offset in scratch memory.
template <typename T>
struct Slot {
  int64_t offset = 0;

  T* in(std::byte* scratch) const { return reinterpret_cast<T*>(scratch + offset); }
};

class ScratchLayout {
 public:
  // Each array starts a cache line.
  template <typename T>
  Slot<T> add(int64_t count) {
    const Slot<T> slot{bytes_};
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), kernel::kLineBytes);
    return slot;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

// Rows an odd number of cache lines apart fall into different cache sets.
constexpr int64_t odd_lines(int64_t bytes) {
  return (ceil_div(bytes, kernel::kLineBytes) | 1) * kernel::kLineBytes;
}

}  // namespace woq

#endif  // WOQ_RUNTIME_SCRATCH_H_
