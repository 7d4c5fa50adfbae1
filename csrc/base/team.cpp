#include "base/team.h"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <exception>

namespace woq {
namespace {

thread_local Team* led_here = nullptr;

// A quarter of the smallest L2 that we plan for, and some 10 microseconds of a core's reading.
constexpr int64_t kMostBytesAhead = int64_t{128} << 10;
constexpr int64_t kLineBytes = 64;
// Between two looks at the step. More would fill the core's miss buffers, and delay the look.
constexpr int kLinesAtOnce = 4;

class Reader {
 public:
  void aim(const Upcoming* upcoming, Teammate self) {
    if (upcoming == upcoming_) return;
    upcoming_ = upcoming;
    left_ = 0;
    if (upcoming == nullptr) return;
    int64_t total = 0;
    for (const int64_t size : upcoming->sizes) total += size;
    int64_t skipped = total * self.index / self.team_size;
    for (int run = 0; run < Upcoming::kMostRuns; skipped -= upcoming->sizes[run++]) {
      if (skipped >= upcoming->sizes[run]) continue;
      next_ = upcoming->starts[run] + skipped;
      left_ = std::min({kMostBytesAhead, total / self.team_size, upcoming->sizes[run] - skipped});
      return;
    }
  }

  // False once there is nothing left to fetch.
  bool fetch() {
    if (left_ < kLinesAtOnce * kLineBytes) return false;
    for (int i = 0; i < kLinesAtOnce; ++i, next_ += kLineBytes) __builtin_prefetch(next_, 0, 2);
    left_ -= kLinesAtOnce * kLineBytes;
    return true;
  }

 private:
  const Upcoming* upcoming_ = nullptr;
  const std::byte* next_ = nullptr;
  int64_t left_ = 0;
};

}  // namespace

void Waiting::pause() {
  if (spins_left_ == 0) {
    sched_yield();
    return;
  }
  --spins_left_;
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

Team* Team::current() { return led_here; }

void Team::lead(int threads, const std::function<void(Team&)>& leader) {
  Team team;
  std::exception_ptr failure;
  const auto take_lead = [&](int size) {
    team.size_ = size;
    led_here = &team;
    try {
      leader(team);
    } catch (...) {
      failure = std::current_exception();
    }
    led_here = nullptr;
    team.post(0);
  };
  if (threads == 1) {
    take_lead(1);
  } else {
#pragma omp parallel num_threads(threads)
    {
      const Teammate self{omp_get_thread_num(), omp_get_num_threads()};
      self.index == 0 ? take_lead(self.team_size) : team.serve(self);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Team::post(int threads) {
  const uint64_t number = (step_.load(std::memory_order_relaxed) >> kThreadBits) + 1;
  upcoming_.store(next_upcoming_, std::memory_order_relaxed);
  step_.store(number << kThreadBits | threads, std::memory_order_release);
}

void Team::run(int threads, Task task, const void* context) {
  threads = std::min(threads, size_);
  if (threads <= 1) return task(context, {0, 1});
  task_ = task;
  context_ = context;
  working_.store(threads - 1, std::memory_order_relaxed);
  post(threads);
  led_here = nullptr;
  task(context, {0, threads});
  led_here = this;
  Reader reader;
  reader.aim(next_upcoming_, {0, size_});
  for (Waiting waiting; working_.load(std::memory_order_acquire) != 0;) {
    if (!reader.fetch()) waiting.pause();
  }
}

void Team::serve(Teammate self) {
  Reader reader;
  for (uint64_t done = 0;;) {
    uint64_t step = 0;
    for (Waiting waiting; (step = step_.load(std::memory_order_acquire)) == done;) {
      if (!reader.fetch()) waiting.pause();
    }
    done = step;
    const auto threads = static_cast<int>(step & ((1U << kThreadBits) - 1));
    if (threads == 0) return;
    reader.aim(upcoming_.load(std::memory_order_relaxed), self);
    if (self.index >= threads) continue;
    task_(context_, {self.index, threads});
    working_.fetch_sub(1, std::memory_order_release);
  }
}

}  // namespace woq
