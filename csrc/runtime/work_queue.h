// Follows a Schedule. It is dealt for the plan's threads, and however few come, they do it all.
#ifndef WOQ_RUNTIME_WORK_QUEUE_H_
#define WOQ_RUNTIME_WORK_QUEUE_H_

#include <atomic>
#include <new>

#include "plan/schedule.h"
#include "runtime/scratch.h"

namespace woq {

class WorkQueue {
 public:
  WorkQueue(const Plan& plan, int64_t most_split_tiles, ScratchLayout& shared)
      : workers_at_(shared.add<Worker>(plan.threads)),
        taken_at_(shared.add<Counter>(plan.threads)),
        segments_left_at_(shared.add<Counter>(most_split_tiles)) {}

  // One thread deals, while no other uses the queue.
  void deal(const Schedule& schedule, int segments, std::byte* shared) {
    schedule_ = schedule;
    workers_ = workers_at_.in(shared);
    taken_ = taken_at_.in(shared);
    segments_left_ = segments_left_at_.in(shared);
    for (int worker = 0; worker < schedule.workers(); ++worker) {
      const Span whole = schedule.whole_tasks(worker);
      const Span split = schedule.split_tasks(worker);
      new (workers_ + worker) Worker{{{whole.begin}, whole.end}, {{split.begin}, split.end}};
    }
    for (int domain = 0; domain < schedule.domains(); ++domain) new (taken_ + domain) Counter{{0}};
    for (int64_t slot = 0; slot < schedule.split_tiles(); ++slot) {
      new (segments_left_ + slot) Counter{{segments}};
    }
  }

  const Schedule& schedule() const { return schedule_; }

  // A free worker in the domain, or else in the next that has one. Threads are not pinned, so each
  // finds the work that belongs where it happens to be.
  int claim_worker(int domain) const {
    for (;; domain = (domain + 1) % schedule_.domains()) {
      const Span workers = schedule_.workers_of(domain);
      const int before = taken_[domain].value.fetch_add(1, std::memory_order_relaxed);
      if (before < workers.size()) return static_cast<int>(workers.begin) + before;
    }
  }

  // Between them, the threads call whole(tile) or part(piece) once for each task. The small tasks
  // come last, where they fill the gaps.
  template <typename Whole, typename Part>
  void drain(int worker, const Whole& whole, const Part& part) const {
    schedule_.visit_nearest_first(worker, [&](int other) {
      workers_[other].whole.drain([&](int64_t task) { whole(schedule_.tile_of(task)); });
    });
    if (schedule_.split_tiles() == 0) return;
    schedule_.visit_nearest_first(worker, [&](int other) {
      workers_[other].split.drain([&](int64_t task) { part(schedule_.piece_of(task)); });
    });
  }

  // True for the thread that did the last segment of a split tile, which now sees all the sums.
  bool completes(const Schedule::Piece& piece) const {
    return segments_left_[piece.slot].value.fetch_sub(1, std::memory_order_acq_rel) == 1;
  }

 private:
  struct Run {
    std::atomic<int64_t> next;
    int64_t end;

    template <typename Fn>
    void drain(const Fn& fn) {
      while (next.load(std::memory_order_relaxed) < end) {
        const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
        if (task < end) fn(task);
      }
    }
  };

  struct alignas(64) Worker {
    Run whole;
    Run split;
  };

  struct alignas(64) Counter {
    std::atomic<int32_t> value;
  };

  Slot<Worker> workers_at_;
  Slot<Counter> taken_at_;
  Slot<Counter> segments_left_at_;
  Schedule schedule_;
  Worker* workers_ = nullptr;
  Counter* taken_ = nullptr;
  Counter* segments_left_ = nullptr;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_WORK_QUEUE_H_
