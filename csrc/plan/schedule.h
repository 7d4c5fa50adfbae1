// Which thread starts with which work. The runtime follows it and the simulation replays it.
//
// Each thread becomes one of the workers. A worker has a run of whole tiles and a run of segments
// of the tiles that are split, and a domain has a run of workers. One that is done steals tasks.
#ifndef WOQ_PLAN_SCHEDULE_H_
#define WOQ_PLAN_SCHEDULE_H_

#include <cstdint>

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// Split-K keeps each segment's sums apart until all are done. No more tiles are split than fit.
inline constexpr int64_t kSplitWorkspaceBytes = int64_t{32} << 20;

// From `begin` up to `end`.
struct Span {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// Share `index` of `count` things in `shares` runs, whose sizes differ by at most one.
constexpr Span share_of(int64_t count, int64_t index, int64_t shares) {
  return {count * index / shares, count * (index + 1) / shares};
}

// The share that holds `thing`.
constexpr int64_t share_with(int64_t thing, int64_t count, int64_t shares) {
  return ((thing + 1) * shares - 1) / count;
}

// Domain d has share d of the positions. This deals it every `domains`-th chunk of neighbouring
// tiles, and an even share of what is left after the last whole round. It is a bijection.
int64_t remap(int64_t position, int64_t tiles, int domains, int64_t chunk);

// How many of the tiles are split by segment, if a segment's sums take `sum_bytes`.
int64_t count_split_tiles(const Plan& plan, int64_t tiles, int64_t sum_bytes);

class Schedule {
 public:
  struct Piece {
    int64_t slot;  // which of the split tiles
    int64_t tile;
    int segment;
  };

  Schedule() = default;
  Schedule(const Plan& plan, const Machine& machine, int64_t tiles, int64_t sum_bytes);

  int workers() const { return workers_; }
  int domains() const { return domains_; }
  int64_t split_tiles() const { return split_; }

  Span workers_of(int domain) const { return share_of(workers_, domain, domains_); }
  int domain_of(int worker) const {
    return static_cast<int>(share_with(worker, workers_, domains_));
  }
  int node_of(int domain) const { return static_cast<int>(share_with(domain, domains_, nodes_)); }

  Span whole_tasks(int worker) const { return share_of(tiles_ - split_, worker, workers_); }
  Span split_tasks(int worker) const { return share_of(split_ * segments_, worker, workers_); }

  // The split tiles are spread evenly among the others, so that every task stays near its worker.
  int64_t tile_of(int64_t whole_task) const;
  Piece piece_of(int64_t split_task) const;

  // Calls fn with every worker once: this one, the rest of its domain, of its node, and of all.
  template <typename Fn>
  void visit_nearest_first(int worker, const Fn& fn) const {
    Span inner{worker, worker + 1};
    const auto widen_to = [&](Span outer) {
      // Each starts after its own place, so that they do not all steal from one worker.
      const int64_t count = outer.size() - inner.size();
      int64_t step = count > 1 ? (worker - inner.begin) % count : 0;
      for (int64_t i = 0; i < count; ++i, step = step + 1 == count ? 0 : step + 1) {
        const int64_t next = inner.end + step;
        fn(static_cast<int>(next < outer.end ? next : next - outer.size()));
      }
      inner = outer;
    };
    fn(worker);
    if (domains_ > 1) {
      const int domain = domain_of(worker);
      const Span near = share_of(domains_, node_of(domain), nodes_);
      widen_to(workers_of(domain));
      widen_to({workers_ * near.begin / domains_, workers_ * near.end / domains_});
    }
    widen_to({0, workers_});
  }

 private:
  int64_t tiles_ = 0;
  int64_t split_ = 0;
  int64_t chunk_ = 0;
  int segments_ = 0;
  int workers_ = 1;
  int domains_ = 1;
  int nodes_ = 1;
};

}  // namespace woq

#endif  // WOQ_PLAN_SCHEDULE_H_
