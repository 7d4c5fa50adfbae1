// OpenMP regions. What runs inside one must not throw.
#ifndef WOQ_RUNTIME_PARALLEL_H_
#define WOQ_RUNTIME_PARALLEL_H_

#include <omp.h>

#include <cstdint>

namespace woq {

// The most threads to use, given the caller's wish (0 for OpenMP's count). In a forked child it is
// 1: GNU OpenMP would wait there for ever for the parent's threads.
int usable_threads(int wanted);

// Calls fn(index) for each index below count.
template <typename Fn>
void parallel_for(int64_t count, int threads, const Fn& fn) {
  const int usable = usable_threads(threads);
  if (usable == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) fn(index);
    return;
  }
#pragma omp parallel for schedule(guided) num_threads(usable)
  for (int64_t index = 0; index < count; ++index) fn(index);
}

// One thread's place in a team, which may be smaller than was asked for.
struct Teammate {
  int index;
  int team_size;

  void wait_for_team() const {
    if (team_size > 1) {
#pragma omp barrier
    }
  }
};

// Calls fn(Teammate) on each thread of a team.
template <typename Fn>
void run_team(int threads, const Fn& fn) {
  if (threads == 1) {
    fn(Teammate{0, 1});
    return;
  }
#pragma omp parallel num_threads(threads)
  fn(Teammate{omp_get_thread_num(), omp_get_num_threads()});
}

}  // namespace woq

#endif  // WOQ_RUNTIME_PARALLEL_H_
