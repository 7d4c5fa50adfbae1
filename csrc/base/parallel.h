// Parallel steps: each is an OpenMP region, unless the caller leads a Team. What runs inside one
// must not throw.
#ifndef WOQ_BASE_PARALLEL_H_
#define WOQ_BASE_PARALLEL_H_

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/team.h"

namespace woq {

// The most threads to use, given the caller's wish (0 for OpenMP's count). In a forked child it is
// 1: GNU OpenMP would wait there for ever for the parent's threads.
int usable_threads(int wanted);

// The same for a region that no plan has sized. OpenMP ends the process if it cannot start a
// thread, and more than the CPUs would gain nothing.
int startable_threads(int wanted);

// Calls fn(index) for each index below count.
template <typename Fn>
void parallel_for(int64_t count, int threads, const Fn& fn) {
  const int usable = startable_threads(threads);
  if (usable == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) fn(index);
    return;
  }
  if (Team* team = Team::current()) {
    std::atomic<int64_t> next{0};
    const int64_t run = std::max<int64_t>(count / (8 * usable), 1);
    return team->share(static_cast<int>(std::min<int64_t>(usable, count)), [&](Teammate /*self*/) {
      for (int64_t first = 0; (first = next.fetch_add(run, std::memory_order_relaxed)) < count;) {
        for (int64_t index = first; index < std::min(first + run, count); ++index) fn(index);
      }
    });
  }
#pragma omp parallel for schedule(guided) num_threads(usable)
  for (int64_t index = 0; index < count; ++index) fn(index);
}

// OpenMP's own barrier would wait for the idle threads of the pool too, and makes a system call.
class alignas(64) Barrier {
 public:
  void wait(Teammate self);

 private:
  std::atomic<int> arrived_{0};
  std::atomic<unsigned> round_{0};
};

// Calls fn(Teammate) on each of at most `threads` threads. GNU OpenMP ends the threads that a
// smaller region leaves out, and the next large one, ours or torch's, starts them anew at tens of
// microseconds each. So a region takes the whole `pool`, and those it does not need leave at once.
template <typename Fn>
void run_team(int threads, int pool, const Fn& fn) {
  if (threads == 1) {
    fn(Teammate{0, 1});
    return;
  }
  if (Team* team = Team::current()) return team->share(threads, fn);
#pragma omp parallel num_threads(std::max(threads, pool))
  {
    const Teammate self{omp_get_thread_num(), std::min(omp_get_num_threads(), threads)};
    if (self.index < threads) fn(self);
  }
}

}  // namespace woq

#endif  // WOQ_BASE_PARALLEL_H_
