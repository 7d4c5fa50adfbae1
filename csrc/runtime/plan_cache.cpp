#include "runtime/plan_cache.h"

#include <memory>

#include "host/host.h"
#include "plan/planner.h"

namespace woq {
namespace {

// A model poses a few dozen problems over and over, and a search for one takes microseconds.
class RecentPlans {
 public:
  const Plan& operator[](const Problem& problem) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    uint64_t hash = 0;
    for (const int64_t size : {problem.m, problem.n, problem.depth}) {
      hash = (hash ^ static_cast<uint64_t>(size)) * kGoldenRatio;
    }
    Entry(&set)[kWays] = entries_[hash >> (64 - kSetBits)];
    for (const Entry& entry : set) {
      if (entry.problem.fields() == problem.fields() && entry.plan.numerics.engine != nullptr) {
        return entry.plan;
      }
    }
    Entry& replaced = set[misses_++ % kWays];
    replaced = {problem, make_plan(problem, host_machine())};
    return replaced.plan;
  }

 private:
  static constexpr int kSetBits = 4;
  static constexpr int kWays = 5;

  struct Entry {
    Problem problem;
    Plan plan;
  };

  Entry entries_[1 << kSetBits][kWays];
  unsigned misses_ = 0;
};

}  // namespace

Plan host_plan(const Problem& problem) {
  // On the heap, or each thread of the process would carry one.
  thread_local const auto recent = std::make_unique<RecentPlans>();
  return (*recent)[problem];
}

}  // namespace woq
