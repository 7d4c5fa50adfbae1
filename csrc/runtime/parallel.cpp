#include "runtime/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "weight/check.h"

namespace woq {
namespace {

constexpr int kMaxThreads = 4096;

std::atomic<bool> forked{false};

// Registered when the library loads, since others may start OpenMP's threads before we do.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int usable_threads(int wanted) {
  if (wanted < 0) refuse("threads is ", wanted, "; it must be positive, or 0 for OpenMP's count");
  if (forked.load(std::memory_order_relaxed)) return 1;
  return std::min(wanted != 0 ? wanted : omp_get_max_threads(), kMaxThreads);
}

}  // namespace woq
