#include "plan/simulation.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>
#include <vector>

#include "plan/cost.h"
#include "plan/schedule.h"
#include "tables.h"

namespace woq {
namespace {

class Replay {
 public:
  Replay(const Problem& problem, const Machine& machine, const Plan& plan)
      : problem_(problem),
        machine_(machine),
        plan_(plan),
        grid_(problem, plan),
        schedule_(plan, machine, grid_.count(), grid_.sum_bytes),
        segments_left_(schedule_.split_tiles(), plan.numerics.segments),
        seen_(schedule_.domains() * (grid_.row_bands + grid_.column_bands)) {
    for (int worker = 0; worker < schedule_.workers(); ++worker) {
      whole_.push_back(schedule_.whole_tasks(worker));
      split_.push_back(schedule_.split_tasks(worker));
    }
  }

  Simulation run() {
    using Event = std::pair<double, int>;  // when a worker is free
    std::priority_queue<Event, std::vector<Event>, std::greater<>> free;
    for (int worker = 0; worker < schedule_.workers(); ++worker) free.emplace(0, worker);
    Simulation result;
    double busy = 0;
    while (!free.empty()) {
      const auto [now, worker] = free.top();
      free.pop();
      const double slowdown = worker >= machine_.cpus - machine_.slow_cpus ? 2 : 1;
      if (const double cycles = next_task(worker); cycles > 0) {
        free.emplace(now + slowdown * cycles, worker);
      } else {
        busy += now;
        result.cycles = now;
      }
    }
    if (busy == 0) return result;
    result.balance = busy / (schedule_.workers() * result.cycles);
    result.domain_bytes = (weight_bytes_ + x_bytes_) / schedule_.domains();
    result.remote_share = remote_bytes_ / weight_bytes_;
    return result;
  }

 private:
  // The nearest task that is left in the runs, or -1.
  int64_t take(std::vector<Span>& runs, int worker) const {
    if (runs[worker].size() > 0) return runs[worker].begin++;
    int64_t task = -1;
    schedule_.visit_nearest_first(worker, [&](int other) {
      if (task < 0 && runs[other].size() > 0) task = runs[other].begin++;
    });
    return task;
  }

  // The cycles of the worker's next task, or 0.
  double next_task(int worker) {
    const int segments = plan_.numerics.segments;
    if (const int64_t task = take(whole_, worker); task >= 0) {
      return multiply(worker, schedule_.tile_of(task), {0, segments}, false);
    }
    const int64_t task = take(split_, worker);
    if (task < 0) return 0;
    const Schedule::Piece piece = schedule_.piece_of(task);
    const bool completes = --segments_left_[piece.slot] == 0;
    return multiply(worker, piece.tile, {piece.segment, piece.segment + 1}, completes);
  }

  double multiply(int worker, int64_t tile, Span segments, bool reduces) {
    const int64_t row_band = tile % grid_.row_bands;
    const int64_t column_band = tile / grid_.row_bands;
    const int64_t rows = std::min<int64_t>(plan_.mc, grid_.rows - row_band * plan_.mc);
    const int64_t cols = std::min<int64_t>(plan_.nc, problem_.n - column_band * plan_.nc);
    const int domain = schedule_.domain_of(worker);
    const bool remote =
        machine_.nodes > 1 &&
        share_with(column_band, grid_.column_bands, machine_.nodes) != schedule_.node_of(domain);
    uint32_t* const seen = &seen_[domain * (grid_.row_bands + grid_.column_bands)];
    const int all = plan_.numerics.segments;
    double cycles = (segments.size() < all ? handover_cycles(rows, cols) : 0) +
                    (reduces ? handover_cycles(all * rows, cols) : 0);
    for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
      const int64_t length = plan_.numerics.segment;
      const int64_t depth = std::min(length, problem_.depth - segment * length);
      const auto is_new = [&](int64_t band) {
        return (std::exchange(seen[band], seen[band] | 1U << segment) >> segment & 1U) == 0;
      };
      if (is_new(row_band)) {
        x_bytes_ += static_cast<double>(rows * depth * plan_.numerics.engine->value_bytes);
      }
      if (is_new(grid_.row_bands + column_band)) {
        const double bytes = static_cast<double>(cols * depth * info_of(problem_.format).bits) / 8;
        weight_bytes_ += bytes;
        remote_bytes_ += remote ? bytes : 0;
      }
      cycles += multiply_cycles(problem_, machine_, plan_, rows, cols, depth);
    }
    return cycles;
  }

  const Problem& problem_;
  const Machine& machine_;
  const Plan& plan_;
  TileGrid grid_;
  Schedule schedule_;
  std::vector<Span> whole_;
  std::vector<Span> split_;
  std::vector<int> segments_left_;
  std::vector<uint32_t> seen_;  // by domain and band, a bit for each segment that it has read
  double x_bytes_ = 0;
  double weight_bytes_ = 0;
  double remote_bytes_ = 0;
};

}  // namespace

Simulation simulate(const Problem& problem, const Machine& machine, const Plan& plan) {
  return Replay(problem, machine, plan).run();
}

}  // namespace woq
