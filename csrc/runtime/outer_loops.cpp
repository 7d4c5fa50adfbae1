#include "runtime/outer_loops.h"

#include <algorithm>

#include "base/few.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "host/host.h"
#include "host/topology.h"
#include "plan/sharing.h"
#include "runtime/tiling.h"
#include "runtime/work_queue.h"

namespace woq {
namespace {

thread_local Arena dense_arena(/*huge_pages=*/true);
thread_local Arena sparse_arena(/*huge_pages=*/false);

// Up to here, the caller converts x sooner than the team could and then meet.
constexpr int64_t kValuesConvertedAlone = 4096;

struct Layouts {
  ScratchLayout shared;
  ScratchLayout sparse;
  ScratchLayout per_thread;
};

// The tiles of y that one setup makes, and how the threads get them.
class TileWork {
 public:
  TileWork(const Setup& setup, const Machine& machine, const ConvertedX& x, int64_t chunk_rows,
           Layouts& layouts)
      : setup_(setup),
        machine_(machine),
        alone_(setup.plan.threads == 1 && !setup.plan.split_every_tile),
        nodes_(alone_ ? 1 : std::max(machine.nodes, 1)),
        product_(setup, x, layouts.per_thread),
        queue_(setup.plan, most_split_tiles(chunk_rows), layouts.shared) {
    split_sums_ = layouts.shared.add<float>(most_split_tiles(chunk_rows) *
                                            setup.plan.numerics.segments * product_.sum_floats());
    tile_starts_ = layouts.shared.add<int64_t>(Tiling::starts_needed(setup.job, nodes_));
    saved_tiles_ = layouts.per_thread.add<std::byte>(kernel::kLineBytes);
  }

  void deal(Span rows, std::byte* shared) {
    tiles_ = Tiling(setup_, rows, nodes_, tile_starts_.in(shared));
    if (alone_) return;
    queue_.deal({setup_.plan, machine_, tiles_.count(), sum_bytes()}, setup_.plan.numerics.segments,
                shared);
  }

  void multiply(Teammate self, std::byte* shared, std::byte* scratch) const {
    const kernel::MultiplyStages& stages = setup_.stages;
    if (stages.enter != nullptr) stages.enter(saved_tiles_.in(scratch), setup_.plan.numerics.strip);
    const auto whole = [&](int64_t tile) { product_.run_whole(tiles_[tile], scratch); };
    if (alone_) {
      for (int64_t tile = 0; tile < tiles_.count(); ++tile) whole(tile);
    } else {
      queue_.drain(worker_of(self), whole, [&](const Schedule::Piece& piece) {
        const Tile tile = tiles_[piece.tile];
        const int64_t floats = product_.sum_floats();
        float* const sums =
            split_sums_.in(shared) + piece.slot * setup_.plan.numerics.segments * floats;
        product_.run_segment(tile, piece.segment, sums + piece.segment * floats, scratch);
        if (queue_.completes(piece)) product_.finish_segments(tile, sums, scratch);
      });
    }
    if (stages.leave != nullptr) stages.leave(saved_tiles_.in(scratch));
  }

 private:
  int64_t sum_bytes() const { return 4 * product_.sum_floats(); }

  // In any chunk of rows. A last wave is at most one tile a thread.
  int64_t most_split_tiles(int64_t chunk_rows) const {
    const Plan& plan = setup_.plan;
    if (!plan.split_k && !plan.split_every_tile) return 0;
    int64_t tiles = 0;
    for (int i = 0; i < setup_.job.layer_count; ++i) {
      tiles +=
          ceil_div(chunk_rows, plan.mc) * ceil_div(setup_.job.layers[i].weights[0]->n(), plan.nc);
    }
    if (!plan.split_every_tile) tiles = std::min<int64_t>(tiles, plan.threads);
    return count_split_tiles(plan, tiles, sum_bytes());
  }

  int worker_of(Teammate self) const {
    const int domains = queue_.schedule().domains();
    if (domains == 1) return self.index;
    return queue_.claim_worker(current_domain(host_topology()) % machine_.domains * domains /
                               machine_.domains);
  }

  const Setup& setup_;
  const Machine& machine_;
  bool alone_;  // one thread needs no queue
  int nodes_;
  TileProduct product_;
  WorkQueue queue_;
  Tiling tiles_;
  Slot<float> split_sums_;
  Slot<int64_t> tile_starts_;
  Slot<std::byte> saved_tiles_;
};

class OuterLoops {
 public:
  // All memory is reserved here, on the calling thread, where a failure can be thrown.
  OuterLoops(const Setup* const* setups, int count, const Machine& machine)
      : first_(*setups[0]), machine_(machine), chunk_rows_(first_.job.rows()) {
    for (int i = 0; i < count; ++i) chunk_rows_ = std::min(chunk_rows_, setups[i]->plan.m_chunk);
    for (int i = 0; i < count; ++i) {
      work_.emplace_back(*setups[i], machine, x_for(*setups[i]), chunk_rows_, layouts_);
    }
    // A page apart, one thread's hardware prefetches do not take another's lines.
    const int threads = first_.plan.threads;
    layouts_.per_thread.add<std::byte>(threads > 1 ? 4096 : 0);
    thread_scratch_ = layouts_.shared.add<std::byte>(threads * layouts_.per_thread.bytes());
    shared_ = dense_arena.reserve(layouts_.shared.bytes());
    std::byte* const sparse = sparse_arena.reserve(layouts_.sparse.bytes());
    for (ConvertedX& x : xs_) x.bind(shared_, sparse);
  }

  void run() {
    const bool early = chunk_rows_ * first_.problem.depth <= kValuesConvertedAlone;
    if (early) prepare({0, chunk_rows_}, {0, 1});
    run_team(first_.plan.threads, available_threads(first_.problem, machine_),
             [&](Teammate self) { work(self, early); });
  }

 private:
  const ConvertedX& x_for(const Setup& setup) {
    for (const ConvertedX& x : xs_) {
      if (x.serves(setup)) return x;
    }
    return xs_.emplace_back(setup, chunk_rows_, layouts_.shared, layouts_.sparse,
                            layouts_.per_thread);
  }

  std::byte* scratch_of(Teammate self) const {
    return thread_scratch_.in(shared_) + self.index * layouts_.per_thread.bytes();
  }

  void work(Teammate self, bool first_is_prepared) {
    const int64_t rows = first_.job.rows();
    for (int64_t begin = 0; begin < rows; begin += chunk_rows_) {
      if (begin != 0) barrier_.wait(self);
      if (begin != 0 || !first_is_prepared) {
        prepare({begin, std::min(begin + chunk_rows_, rows)}, self);
        barrier_.wait(self);
      }
      for (const TileWork& tiles : work_) tiles.multiply(self, shared_, scratch_of(self));
    }
  }

  // Deals the tiles and converts x. Threads take runs of segments, as they do of a split tile,
  // which then finds its part of x in the core's own cache.
  void prepare(Span rows, Teammate self) {
    if (self.index == 0) {
      for (TileWork& tiles : work_) tiles.deal(rows, shared_);
    }
    for (const ConvertedX& x : xs_) {
      const int64_t count = rows.size() * x.segments();
      const Span mine =
          self.team_size == 1 ? Span{0, count} : share_of(count, self.index, self.team_size);
      for (int64_t piece = mine.begin; piece < mine.end; ++piece) {
        const int64_t row = piece % rows.size();
        x.convert(rows.begin + row, row, static_cast<int>(piece / rows.size()), scratch_of(self));
      }
    }
  }

  Barrier barrier_;
  const Setup& first_;
  const Machine& machine_;
  int64_t chunk_rows_;
  Layouts layouts_;
  Few<ConvertedX, kMostSetups> xs_;
  Few<TileWork, kMostSetups> work_;
  Slot<std::byte> thread_scratch_;
  std::byte* shared_ = nullptr;
};

}  // namespace

size_t scratch_bytes_held() { return dense_arena.size() + sparse_arena.size(); }

void run_outer_loops(const Setup* const* setups, int count, const Machine& machine) {
  OuterLoops(setups, count, machine).run();
}

}  // namespace woq
