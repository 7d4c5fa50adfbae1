// Deals tasks to threads. Each has a run of neighbouring tasks, and takes others' when it is done.
#ifndef WOQ_RUNTIME_WORK_QUEUE_H_
#define WOQ_RUNTIME_WORK_QUEUE_H_

#include <atomic>
#include <new>

#include "runtime/parallel.h"

namespace woq {

class WorkQueue {
 public:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // Every thread of the team constructs one on the same `runs`, before a barrier.
  WorkQueue(Run* runs, Teammate self, int64_t tasks) : runs_(runs), self_(self), tasks_(tasks) {
    new (runs + self.index)
        Run{{tasks * self.index / self.team_size}, tasks * (self.index + 1) / self.team_size};
  }

  // Calls fn(task) until none is left. Between them, the threads call it once for each task.
  template <typename Fn>
  void drain(const Fn& fn) const {
    for (int i = 0; tasks_ > 0 && i < self_.team_size; ++i) {
      Run& run = runs_[(self_.index + i) % self_.team_size];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t task = run.next.fetch_add(1, std::memory_order_relaxed);
        if (task < run.end) fn(task);
      }
    }
  }

 private:
  Run* runs_;
  Teammate self_;
  int64_t tasks_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_WORK_QUEUE_H_
