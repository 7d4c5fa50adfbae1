#include "base/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "base/refuse.h"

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

int startable_threads(int wanted) {
  const int usable = usable_threads(wanted);
  return usable > omp_get_max_threads() ? std::min(usable, omp_get_num_procs()) : usable;
}

void Barrier::wait(Teammate self) {
  if (self.team_size == 1) return;
  const unsigned round = round_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == self.team_size) {
    arrived_.store(0, std::memory_order_relaxed);
    round_.store(round + 1, std::memory_order_release);
    return;
  }
  for (Waiting waiting; round_.load(std::memory_order_acquire) == round;) waiting.pause();
}

}  // namespace woq
