#include "runtime/run.h"

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "base/few.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "base/rounding.h"
#include "host/host.h"
#include "plan/explain.h"
#include "plan/planner.h"
#include "runtime/outer_loops.h"
#include "runtime/plan_cache.h"

namespace woq {
namespace {

bool verbose() {
  static const bool on = [] {
    const std::string value = environment_variable("WOQGEMM_VERBOSE");
    return !value.empty() && value != "0";
  }();
  return on;
}

const Machine& machine_of(const Job& job) {
  return job.machine != nullptr ? *job.machine : host_machine();
}

// A job that shares x, with all that its setup refers to.
struct PlannedJob {
  PlannedJob(const Job& from, const Problem& posed)
      : job(from),
        problem(posed),
        plan(job.plan != nullptr      ? *job.plan
             : job.machine != nullptr ? make_plan(problem, *job.machine)
                                      : host_plan(problem)),
        setup{job, problem, plan, data_stages(machine_of(job)), stages_for(job, problem, plan)} {}

  Job job;
  Problem problem;
  Plan plan;
  Setup setup;
};

// At most kMostSetups jobs of one x, each of which shares it.
void run_in_one_region(const Job* jobs, int count) {
  Few<PlannedJob, kMostSetups> planned;
  int threads = 1;
  for (const Job* job = jobs; job != jobs + count; ++job) {
    const Problem problem = problem_of(*job);
    if (problem.m == 0 || problem.n == 0) continue;
    threads = std::max(threads, usable_threads(planned.emplace_back(*job, problem).plan.threads));
  }
  const Setup* setups[kMostSetups];
  int ready = 0;
  for (PlannedJob& one : planned) {
    one.plan.threads = threads;
    setups[ready++] = &one.setup;
    if (!verbose()) continue;
    const std::string line = summarize_plan(one.problem, one.plan);
    static_cast<void>(std::fprintf(stderr, "woqgemm: %s\n", line.c_str()));
  }
  if (ready != 0) run_outer_loops(setups, ready, machine_of(*jobs));
}

// One layer of a job, as a job of its own for each weight, on the layer's rows alone.
class LayerApart {
 public:
  LayerApart(const Job& job, const Layer& layer)
      : layer_(layer),
        job_(job),
        rows_(job.row_end(layer) - layer.row_begin),
        ld_(round_up(layer.weights[0]->n(), kernel::kPanel)) {
    if (job.row_index != nullptr) {
      job_.row_index += layer.row_begin;
    } else {
      row_index_.resize(rows_);
      std::iota(row_index_.begin(), row_index_.end(), layer.row_begin);
      job_.row_index = row_index_.data();
    }
    job_.index_count = rows_;
    job_.layer_count = 1;
    job_.plan = nullptr;
  }

  void run() {
    if (rows_ == 0) return;
    if (layer_.weight_count() == 2) {
      held_ = allocate(rows_ * ld_ * sizeof(float), /*huge_pages=*/true);
      run_weight(0, Matrix(held_.get(), DType::kFloat32, rows_, layer_.weights[0]->n(), ld_, 1),
                 nullptr);
    }
    run_weight(layer_.weight_count() - 1, layer_.y, layer_.store != nullptr ? pass_on : nullptr);
  }

 private:
  void run_weight(int index, const Matrix& y, StoreTile store) {
    Layer alone;
    alone.weights[0] = layer_.weights[index];
    alone.biases[0] = layer_.biases[index];
    alone.y = y;
    alone.store = store;
    alone.context = this;
    Job job = job_;
    job.layers = &alone;
    run_in_one_region(&job, 1);
  }

  // A pair's first results are held, and go with the second's tiles: by rows, as strides differ.
  static void pass_on(void* context, const FinishedTile& tile) {
    const auto& self = *static_cast<const LayerApart*>(context);
    const Layer& layer = self.layer_;
    FinishedTile out = tile;
    out.row += layer.row_begin;
    if (layer.weight_count() == 1) return layer.store(layer.context, out);
    out.rows = 1;
    for (int64_t i = 0; i < tile.rows; ++i, ++out.row) {
      out.values[0] =
          reinterpret_cast<float*>(self.held_.get()) + (tile.row + i) * self.ld_ + tile.col;
      out.values[1] = tile.values[0] + i * tile.ld;
      layer.store(layer.context, out);
    }
  }

  const Layer& layer_;
  Job job_;
  int64_t rows_;
  int64_t ld_;
  std::vector<int64_t> row_index_;
  Allocation held_;
};

}  // namespace

void run(const Job& job) {
  check_job(job);
  if (job.layer_count == 0) return;
  if (shares_x(job)) return run_in_one_region(&job, 1);
  // Siblings of different formats get a plan each.
  Job siblings[kMostSetups];
  int count = 0;
  for (const Layer* layer = job.layers; layer != job.layers + job.layer_count; ++layer) {
    Job& alone = siblings[count] = job;
    alone.layers = layer;
    alone.layer_count = 1;
    alone.plan = nullptr;
    if (!shares_x(alone) || job.row_end(*layer) - layer->row_begin != job.rows()) {
      LayerApart(job, *layer).run();
    } else if (++count == kMostSetups) {
      run_in_one_region(siblings, std::exchange(count, 0));
    }
  }
  run_in_one_region(siblings, count);
}

}  // namespace woq
