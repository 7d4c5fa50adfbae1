// Numbers the tiles of a chunk of rows, over all the layers of a job.
#ifndef WOQ_RUNTIME_TILING_H_
#define WOQ_RUNTIME_TILING_H_

#include <algorithm>

#include "plan/schedule.h"
#include "runtime/tile_product.h"

namespace woq {

// Each NUMA node holds a run of every layer's columns, so tiles go by node, then layer, then
// column. Row bands vary fastest: the codes that one tile brought from memory serve the next from
// cache.
class Tiling {
 public:
  static int64_t starts_needed(const Job& job, int nodes) {
    return int64_t{job.layer_count} * nodes + 1;
  }

  Tiling() = default;
  Tiling(const Setup& setup, Span rows, int nodes, int64_t* starts)
      : job_(&setup.job), plan_(&setup.plan), rows_(rows), nodes_(nodes), starts_(starts) {
    starts[0] = 0;
    for (int node = 0; node < nodes; ++node) {
      for (int i = 0; i < job_->layer_count; ++i, ++parts_) {
        const Layer& layer = job_->layers[i];
        starts[parts_ + 1] = starts[parts_] + row_bands(layer) * column_bands(layer, node).size();
      }
    }
  }

  int64_t count() const { return starts_[parts_]; }

  Tile operator[](int64_t index) const {
    const int64_t part = std::upper_bound(starts_, starts_ + parts_, index) - starts_ - 1;
    const int64_t node = nodes_ == 1 ? 0 : part / job_->layer_count;
    const Layer& layer = job_->layers[part - node * job_->layer_count];
    const int64_t bands = row_bands(layer);
    const int64_t within = index - starts_[part];
    const int64_t first = node == 0 ? 0 : column_bands(layer, node).begin;
    const int64_t row = first_row(layer) + within % bands * plan_->mc;
    const int64_t col = (first + within / bands) * plan_->nc;
    return {&layer,
            row,
            row - rows_.begin,
            col,
            static_cast<int32_t>(std::min<int64_t>(plan_->mc, end_row(layer) - row)),
            static_cast<int32_t>(std::min<int64_t>(plan_->nc, layer.weights[0]->n() - col))};
  }

 private:
  int64_t first_row(const Layer& layer) const { return std::max(rows_.begin, layer.row_begin); }
  int64_t end_row(const Layer& layer) const { return std::min(rows_.end, job_->row_end(layer)); }

  int64_t row_bands(const Layer& layer) const {
    return ceil_div(std::max<int64_t>(end_row(layer) - first_row(layer), 0), plan_->mc);
  }

  Span column_bands(const Layer& layer, int64_t node) const {
    const int64_t bands = ceil_div(layer.weights[0]->n(), plan_->nc);
    return nodes_ == 1 ? Span{0, bands} : share_of(bands, node, nodes_);
  }

  const Job* job_ = nullptr;
  const Plan* plan_ = nullptr;
  Span rows_{};
  int nodes_ = 1;
  int64_t parts_ = 0;
  const int64_t* starts_ = nullptr;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_TILING_H_
