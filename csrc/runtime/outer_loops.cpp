// The outer loops. For each chunk of rows, the team converts x and then shares out the tiles of y.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "plan/planner.h"
#include "runtime/host.h"
#include "runtime/memory.h"
#include "runtime/tile_product.h"
#include "runtime/work_queue.h"

namespace woq {
namespace {

thread_local Arena dense_arena(/*huge_pages=*/true);
thread_local Arena sparse_arena(/*huge_pages=*/false);

// The tiles of the rows from `begin` to `end`. Row blocks vary fastest, so that the codes that one
// tile brought from memory are still in the last cache for the next.
class Tiling {
 public:
  // `starts` has room for each layer's first tile, and the count.
  Tiling(const Setup& setup, int64_t begin, int64_t end, int64_t* starts)
      : job_(setup.job), plan_(setup.plan), begin_(begin), end_(end), starts_(starts) {
    starts[0] = 0;
    for (int i = 0; i < job_.layer_count; ++i) {
      const Layer& layer = job_.layers[i];
      starts[i + 1] = starts[i] + row_blocks(layer) * ceil_div(layer.weights[0]->n(), plan_.nc);
    }
  }

  int64_t count() const { return starts_[job_.layer_count]; }

  Tile operator[](int64_t index) const {
    const int64_t i = std::upper_bound(starts_, starts_ + job_.layer_count, index) - starts_ - 1;
    const Layer& layer = job_.layers[i];
    const int64_t blocks = row_blocks(layer);
    const int64_t row = first_row(layer) + (index - starts_[i]) % blocks * plan_.mc;
    const int64_t col = (index - starts_[i]) / blocks * plan_.nc;
    return {&layer,
            row,
            row - begin_,
            col,
            static_cast<int32_t>(std::min<int64_t>(plan_.mc, end_row(layer) - row)),
            static_cast<int32_t>(std::min<int64_t>(plan_.nc, layer.weights[0]->n() - col))};
  }

 private:
  int64_t first_row(const Layer& layer) const { return std::max(begin_, layer.row_begin); }
  int64_t end_row(const Layer& layer) const { return std::min(end_, job_.row_end(layer)); }
  int64_t row_blocks(const Layer& layer) const {
    return ceil_div(std::max<int64_t>(end_row(layer) - first_row(layer), 0), plan_.mc);
  }

  const Job& job_;
  const Plan& plan_;
  int64_t begin_;
  int64_t end_;
  const int64_t* starts_;
};

class OuterLoops {
 public:
  // All memory is reserved here, on the calling thread, where a failure can be thrown.
  explicit OuterLoops(const Setup& setup)
      : setup_(setup),
        chunk_rows_(std::min(setup.job.rows(), setup.plan.m_chunk)),
        x_(setup, chunk_rows_, shared_layout_, sparse_layout_, thread_layout_),
        product_(setup, x_, thread_layout_) {
    const Plan& plan = setup.plan;
    const int64_t split_tiles = splits() ? plan.threads - 1 : 0;
    runs_ = shared_layout_.add<WorkQueue::Run>(int64_t{2} * plan.threads);
    segments_left_ = shared_layout_.add<std::atomic<int32_t>>(split_tiles);
    split_sums_ =
        shared_layout_.add<float>(split_tiles * plan.numerics.segments * product_.sum_floats());
    tile_starts_ = thread_layout_.add<int64_t>(setup.job.layer_count + 1);
    saved_tiles_ = thread_layout_.add<std::byte>(kernel::kLineBytes);
    // A page apart, one thread's hardware prefetches do not take another's lines.
    thread_layout_.add<std::byte>(plan.threads > 1 ? 4096 : 0);
    thread_scratch_ = shared_layout_.add<std::byte>(plan.threads * thread_layout_.bytes());
    shared_ = dense_arena.reserve(shared_layout_.bytes());
    x_.bind(shared_, sparse_arena.reserve(sparse_layout_.bytes()));
  }

  void operator()(Teammate self) const {
    std::byte* const scratch = thread_scratch_.in(shared_) + self.index * thread_layout_.bytes();
    const kernel::MultiplyStages& stages = setup_.stages;
    if (stages.enter != nullptr) stages.enter(saved_tiles_.in(scratch));
    const int64_t rows = setup_.job.rows();
    for (int64_t begin = 0; begin < rows; begin += chunk_rows_) {
      if (begin != 0) self.wait_for_team();
      run_chunk(begin, std::min(begin + chunk_rows_, rows), self, scratch);
    }
    if (stages.leave != nullptr) stages.leave(saved_tiles_.in(scratch));
  }

 private:
  bool splits() const { return setup_.plan.split_k && setup_.plan.numerics.segments > 1; }

  void run_chunk(int64_t begin, int64_t end, Teammate self, std::byte* scratch) const {
    const int segments = setup_.plan.numerics.segments;
    const Tiling tiles(setup_, begin, end, tile_starts_.in(scratch));
    const int64_t split = splits() ? tiles.count() % self.team_size : 0;
    const int64_t whole = tiles.count() - split;
    const WorkQueue whole_tiles(runs_.in(shared_), self, whole);
    const WorkQueue split_segments(runs_.in(shared_) + self.team_size, self, split * segments);
    std::atomic<int32_t>* const segments_left = segments_left_.in(shared_);
    if (self.index < split) new (segments_left + self.index) std::atomic<int32_t>(segments);

    const int64_t pieces = (end - begin) * segments;
    const int64_t last = pieces * (self.index + 1) / self.team_size;
    for (int64_t piece = pieces * self.index / self.team_size; piece < last; ++piece) {
      const int64_t row = piece / segments;
      x_.convert(begin + row, row, static_cast<int>(piece % segments), scratch);
    }
    self.wait_for_team();

    whole_tiles.drain([&](int64_t task) { product_.run_whole(tiles[task], scratch); });
    split_segments.drain([&](int64_t task) {
      const int64_t index = task / segments;
      const Tile tile = tiles[whole + index];
      float* const sums = split_sums_.in(shared_);
      product_.run_segment(tile, static_cast<int>(task % segments),
                           sums + task * product_.sum_floats(), scratch);
      if (segments_left[index].fetch_sub(1, std::memory_order_acq_rel) == 1) {
        product_.finish_segments(tile, sums + index * segments * product_.sum_floats(), scratch);
      }
    });
  }

  const Setup& setup_;
  int64_t chunk_rows_;
  ScratchLayout shared_layout_;
  ScratchLayout sparse_layout_;
  ScratchLayout thread_layout_;
  ConvertedX x_;
  TileProduct product_;
  Slot<WorkQueue::Run> runs_;
  Slot<std::atomic<int32_t>> segments_left_;
  Slot<float> split_sums_;
  Slot<std::byte> thread_scratch_;
  Slot<int64_t> tile_starts_;
  Slot<std::byte> saved_tiles_;
  std::byte* shared_ = nullptr;
};

bool verbose() {
  static const bool on = [] {
    const char* value = std::getenv("WOQGEMM_VERBOSE");  // NOLINT(concurrency-mt-unsafe)
    return value != nullptr && *value != '\0' && std::strcmp(value, "0") != 0;
  }();
  return on;
}

}  // namespace

size_t scratch_bytes_held() { return dense_arena.size() + sparse_arena.size(); }

void run(const Job& job) {
  check_job(job);
  if (job.layer_count == 0) return;
  const Machine& machine = job.machine != nullptr ? *job.machine : host_machine();
  const Problem problem = problem_of(job);
  if (problem.m == 0 || problem.n == 0) return;
  Plan plan = job.plan != nullptr ? *job.plan : make_plan(problem, machine);
  plan.threads = usable_threads(plan.threads);
  if (verbose()) {
    static_cast<void>(std::fprintf(stderr, "woqgemm: %s\n", summarize_plan(problem, plan).c_str()));
  }
  const Setup setup{job, problem, plan, data_stages(machine), stages_for(job, problem, plan)};
  run_team(plan.threads, OuterLoops(setup));
}

}  // namespace woq
