#include "runtime/outer_loops.h"

#include <algorithm>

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

class OuterLoops {
 public:
  // All memory is reserved here, on the calling thread, where a failure can be thrown.
  OuterLoops(const Setup& setup, const Machine& machine)
      : setup_(setup),
        machine_(machine),
        alone_(setup.plan.threads == 1 && !setup.plan.split_every_tile),
        nodes_(alone_ ? 1 : std::max(machine.nodes, 1)),
        chunk_rows_(std::min(setup.job.rows(), setup.plan.m_chunk)),
        x_(setup, chunk_rows_, shared_layout_, sparse_layout_, thread_layout_),
        product_(setup, x_, thread_layout_),
        queue_(setup.plan, most_split_tiles(), shared_layout_) {
    const Plan& plan = setup.plan;
    split_sums_ = shared_layout_.add<float>(most_split_tiles() * plan.numerics.segments *
                                            product_.sum_floats());
    tile_starts_ = shared_layout_.add<int64_t>(Tiling::starts_needed(setup.job, nodes_));
    saved_tiles_ = thread_layout_.add<std::byte>(kernel::kLineBytes);
    // A page apart, one thread's hardware prefetches do not take another's lines.
    thread_layout_.add<std::byte>(plan.threads > 1 ? 4096 : 0);
    thread_scratch_ = shared_layout_.add<std::byte>(plan.threads * thread_layout_.bytes());
    shared_ = dense_arena.reserve(shared_layout_.bytes());
    x_.bind(shared_, sparse_arena.reserve(sparse_layout_.bytes()));
  }

  void run() {
    const bool early = chunk_rows_ * setup_.problem.depth <= kValuesConvertedAlone;
    if (early) prepare({0, chunk_rows_}, {0, 1});
    run_team(setup_.plan.threads, available_threads(setup_.problem, machine_),
             [&](Teammate self) { work(self, early); });
  }

 private:
  int64_t sum_bytes() const { return 4 * product_.sum_floats(); }

  // In any chunk of rows. A last wave is at most one tile a thread.
  int64_t most_split_tiles() const {
    const Plan& plan = setup_.plan;
    if (!plan.split_k && !plan.split_every_tile) return 0;
    int64_t tiles = 0;
    for (int i = 0; i < setup_.job.layer_count; ++i) {
      tiles +=
          ceil_div(chunk_rows_, plan.mc) * ceil_div(setup_.job.layers[i].weights[0]->n(), plan.nc);
    }
    if (!plan.split_every_tile) tiles = std::min<int64_t>(tiles, plan.threads);
    return count_split_tiles(plan, tiles, sum_bytes());
  }

  std::byte* scratch_of(Teammate self) const {
    return thread_scratch_.in(shared_) + self.index * thread_layout_.bytes();
  }

  void work(Teammate self, bool first_is_prepared) {
    std::byte* const scratch = scratch_of(self);
    const kernel::MultiplyStages& stages = setup_.stages;
    if (stages.enter != nullptr) stages.enter(saved_tiles_.in(scratch), setup_.plan.numerics.block);
    const int64_t rows = setup_.job.rows();
    for (int64_t begin = 0; begin < rows; begin += chunk_rows_) {
      if (begin != 0) barrier_.wait(self);
      if (begin != 0 || !first_is_prepared) {
        prepare({begin, std::min(begin + chunk_rows_, rows)}, self);
        barrier_.wait(self);
      }
      multiply(self, scratch);
    }
    if (stages.leave != nullptr) stages.leave(saved_tiles_.in(scratch));
  }

  // Deals the tiles and converts x. Threads take runs of segments, as they do of a split tile,
  // which then finds its part of x in the core's own cache.
  void prepare(Span rows, Teammate self) {
    const int segments = setup_.plan.numerics.segments;
    if (self.index == 0) {
      tiles_ = Tiling(setup_, rows, nodes_, tile_starts_.in(shared_));
      if (!alone_) {
        queue_.deal({setup_.plan, machine_, tiles_.count(), sum_bytes()}, segments, shared_);
      }
    }
    const int64_t count = rows.size() * segments;
    const Span mine =
        self.team_size == 1 ? Span{0, count} : share_of(count, self.index, self.team_size);
    for (int64_t piece = mine.begin; piece < mine.end; ++piece) {
      const int64_t row = piece % rows.size();
      x_.convert(rows.begin + row, row, static_cast<int>(piece / rows.size()), scratch_of(self));
    }
  }

  int seat_of(Teammate self) const {
    const int domains = queue_.schedule().domains();
    if (domains == 1) return self.index;
    return queue_.take_seat(current_domain(host_topology()) % machine_.domains * domains /
                            machine_.domains);
  }

  void multiply(Teammate self, std::byte* scratch) const {
    const auto whole = [&](int64_t tile) { product_.run_whole(tiles_[tile], scratch); };
    if (alone_) {
      for (int64_t tile = 0; tile < tiles_.count(); ++tile) whole(tile);
      return;
    }
    queue_.drain(seat_of(self), whole, [&](const Schedule::Piece& piece) {
      const Tile tile = tiles_[piece.tile];
      const int64_t floats = product_.sum_floats();
      float* const sums =
          split_sums_.in(shared_) + piece.slot * setup_.plan.numerics.segments * floats;
      product_.run_segment(tile, piece.segment, sums + piece.segment * floats, scratch);
      if (queue_.completes(piece)) product_.finish_segments(tile, sums, scratch);
    });
  }

  Barrier barrier_;
  const Setup& setup_;
  const Machine& machine_;
  bool alone_;  // one thread needs no queue
  int nodes_;
  int64_t chunk_rows_;
  ScratchLayout shared_layout_;
  ScratchLayout sparse_layout_;
  ScratchLayout thread_layout_;
  ConvertedX x_;
  TileProduct product_;
  WorkQueue queue_;
  Tiling tiles_;
  Slot<float> split_sums_;
  Slot<int64_t> tile_starts_;
  Slot<std::byte> thread_scratch_;
  Slot<std::byte> saved_tiles_;
  std::byte* shared_ = nullptr;
};

}  // namespace

size_t scratch_bytes_held() { return dense_arena.size() + sparse_arena.size(); }

void run_outer_loops(const Setup& setup, const Machine& machine) {
  OuterLoops(setup, machine).run();
}

}  // namespace woq
