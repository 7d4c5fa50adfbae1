// Threads that stay in one OpenMP region while their leader runs a sequence of parallel steps.
// Sharing a step then costs two cache lines, where a region costs microseconds and system calls.
#ifndef WOQ_BASE_TEAM_H_
#define WOQ_BASE_TEAM_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace woq {

// One thread's place in a team, which may be smaller than was asked for.
struct Teammate {
  int index;
  int team_size;
};

// One turn of a loop that waits for another thread.
class Waiting {
 public:
  void pause();

 private:
  // After some 20 microseconds, the thread that is awaited may well be waiting for this CPU.
  int spins_left_ = 1024;
};

// Memory that a later step will stream. Its runs are shared out in order, an equal part a thread.
struct Upcoming {
  static constexpr int kMostRuns = 4;

  const std::byte* starts[kMostRuns] = {};
  int64_t sizes[kMostRuns] = {};
};

class Team {
 public:
  // Calls `leader` on this thread, in a region of `threads`. Meanwhile run_team and parallel_for
  // hand their work to the team. What `leader` throws is thrown from here.
  static void lead(int threads, const std::function<void(Team&)>& leader);

  // Null unless this thread leads a team, and is between its steps.
  static Team* current();

  // Calls fn(Teammate) on each of at most `threads` threads, the leader among them.
  template <typename Fn>
  void share(int threads, const Fn& fn) {
    run(
        threads,
        [](const void* context, Teammate self) { (*static_cast<const Fn*>(context))(self); }, &fn);
  }

  // From the next step on, a thread that waits fetches the start of its part of `upcoming`, which
  // must last as long as the team.
  void read_ahead(const Upcoming* upcoming) { next_upcoming_ = upcoming; }

 private:
  using Task = void (*)(const void* context, Teammate self);

  // The count of a step's threads is in the same word as its number, so a thread that has no part
  // in it reads nothing that the next step overwrites.
  static constexpr int kThreadBits = 16;

  void run(int threads, Task task, const void* context);
  void post(int threads);
  void serve(Teammate self);

  int size_ = 1;
  const Upcoming* next_upcoming_ = nullptr;

  alignas(64) std::atomic<uint64_t> step_{0};  // with no threads, it dismisses the team
  std::atomic<const Upcoming*> upcoming_{nullptr};
  Task task_ = nullptr;
  const void* context_ = nullptr;

  alignas(64) std::atomic<int> working_{0};
};

}  // namespace woq

#endif  // WOQ_BASE_TEAM_H_
