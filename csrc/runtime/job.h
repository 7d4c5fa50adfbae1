// A job is one x and the layers that multiply it. Every entry point makes one: the library, the
// operators and generated code.
#ifndef WOQ_RUNTIME_JOB_H_
#define WOQ_RUNTIME_JOB_H_

#include <woq/types.h>

#include "contract.h"
#include "plan/machine.h"
#include "plan/plan.h"
#include "weight/view.h"

namespace woq {

// Finished fp32 values, with the bias added. Rows are padded to whole panels and may be
// overwritten.
struct FinishedTile {
  float* values[2];  // of the layer's first and second weight
  int64_t ld;
  int64_t row;  // of the job, not of the layer's range
  int64_t col;
  int64_t rows;
  int64_t cols;
};

// Called once for each tile, on any thread. It must not throw or start another job.
using StoreTile = void (*)(void* context, const FinishedTile& tile);

struct Layer {
  // A second weight, of the same shape, needs `store`, which gets both tiles: gate and up.
  const WeightView* weights[2] = {nullptr, nullptr};
  ConstMatrix biases[2];

  Matrix y;  // [the layer's rows, N]; unused if there is a `store`
  StoreTile store = nullptr;
  void* context = nullptr;

  // The rows of the job that this layer multiplies; row_end = -1 is the last.
  int64_t row_begin = 0;
  int64_t row_end = -1;

  int weight_count() const { return weights[1] != nullptr ? 2 : 1; }
};

struct Job {
  ConstMatrix x;
  const WeightView* mxfp4_x = nullptr;  // in place of x
  // If set, row i of the job is row row_index[i] of x, for i < index_count.
  const int64_t* row_index = nullptr;
  int64_t index_count = 0;

  // All weights have one K.
  const Layer* layers = nullptr;
  int layer_count = 0;

  DType y_dtype = DType::kFloat32;  // what the results get rounded to, for Precision::kAuto
  Precision precision = Precision::kAuto;
  bool batch_invariant = false;
  int threads = 0;

  // Tables from generated code. One that fits the plan and the weights replaces the library's.
  const kernel::MultiplyStages* const* generated = nullptr;
  int generated_count = 0;

  const Machine* machine = nullptr;  // by default the host; its ISAs must run here
  const Plan* plan = nullptr;        // by default the planner's; else made for problem_of(job)

  int64_t rows() const {
    return row_index != nullptr ? index_count : mxfp4_x != nullptr ? mxfp4_x->n() : x.rows;
  }
  int64_t row_end(const Layer& layer) const { return layer.row_end < 0 ? rows() : layer.row_end; }
};

// Throws std::invalid_argument for a job that cannot run.
void check_job(const Job& job);

// Whether one conversion of x serves all the weights: they have one format and group size, and
// none has g_idx unless it is alone.
bool shares_x(const Job& job);

// Of a job that has a layer, and shares x. It reads only the shapes and types of x.
Problem problem_of(const Job& job);

}  // namespace woq

#endif  // WOQ_RUNTIME_JOB_H_
