#include "program/experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/memory.h"
#include "base/parallel.h"
#include "host/host.h"
#include "program/stages.h"
#include "runtime/run.h"
#include "weight/check.h"

namespace woq {
namespace {

// Tokens are taken in batches whose fp32 parts fit this, so a long prompt needs no more memory.
constexpr int64_t kMaxPartBytes = int64_t{128} << 20;
// Below this many summed values, a parallel region costs more than it saves.
constexpr int64_t kParallelSumValues = int64_t{1} << 16;

// Kept between calls: for a prompt, the kernel would otherwise clear their pages in every layer.
thread_local Arena hidden_arena(/*huge_pages=*/true);
thread_local Arena parts_arena(/*huge_pages=*/true);

template <typename Void>
BasicMatrix<Void> rows_of(BasicMatrix<Void> matrix, int64_t begin, int64_t end) {
  if (!matrix.present()) return matrix;
  matrix.data = address_of(matrix, begin, 0);
  matrix.rows = end - begin;
  return matrix;
}

// A routed expert, and its rows among the (token, slot) pairs once those are sorted by expert.
struct Group {
  int64_t expert;
  int64_t begin;
  int64_t end;
  std::array<WeightView, kProjections> weights;
};

struct GateStore {
  const program::Stages& stages;
  program::Gate gate;
  Matrix hidden;
};

void store_gated(void* context, const FinishedTile& tile) {
  const auto& [stages, gate, hidden] = *static_cast<const GateStore*>(context);
  for (int64_t row = 0; row < tile.rows; ++row) {
    stages.gate(gate, tile.values[0] + row * tile.ld, tile.values[1] + row * tile.ld, tile.cols,
                address_of(hidden, tile.row + row, tile.col), hidden.dtype);
  }
}

class Batch {
 public:
  Batch(const ConstMatrix& x, const Routing& routing, const Experts& experts,
        const Options& options)
      : x_(x),
        routing_(routing),
        experts_(experts),
        options_(options),
        stages_(data_stages(host_machine())) {
    sort_by_expert();
  }

  void run_into(const Matrix& y) const {
    const auto rows = static_cast<int64_t>(tokens_.size());
    const int64_t width = groups_.empty() ? 0 : groups_[0].weights[kGate].n();
    const Matrix hidden(hidden_arena.reserve(rows * width * size_of(x_.dtype)), x_.dtype, rows,
                        width);
    const Matrix parts(parts_arena.reserve(rows * x_.cols * sizeof(float)), DType::kFloat32, rows,
                       x_.cols);
    if (!groups_.empty()) {
      run_gate_and_up(hidden);
      run_down(hidden, parts);
    }
    sum_parts(parts, y);
  }

 private:
  void sort_by_expert() {
    const int64_t top_k = routing_.index.cols;
    std::vector<std::pair<int64_t, int64_t>> pairs;  // expert, then token * top_k + slot
    pairs.reserve(x_.rows * top_k);
    for (int64_t i = 0; i < x_.rows * top_k; ++i) {
      const int64_t expert = load_integer(routing_.index, i / top_k, i % top_k);
      if (expert < 0 || expert > experts_.count()) {
        refuse("top_k_index holds ", expert, "; there are ", experts_.count(), " experts");
      }
      if (expert < experts_.count()) pairs.emplace_back(expert, i);
    }
    std::sort(pairs.begin(), pairs.end());
    row_of_slot_.assign(x_.rows * top_k, -1);
    for (const auto& [expert, slot] : pairs) {
      const auto row = static_cast<int64_t>(tokens_.size());
      if (groups_.empty() || groups_.back().expert != expert) add_group(expert, row);
      groups_.back().end = row + 1;
      row_of_slot_[slot] = row;
      tokens_.push_back(slot / top_k);
    }
  }

  void add_group(int64_t expert, int64_t row) {
    const auto weight = [&](int64_t index, Projection projection) {
      return weight_of(experts_, index, projection);
    };
    groups_.push_back(
        {expert, row, row, {weight(expert, kGate), weight(expert, kUp), weight(expert, kDown)}});
    const int64_t width = groups_[0].weights[kGate].n();
    for (const Projection projection : {kGate, kUp, kDown}) {
      const WeightView& view = groups_.back().weights[projection];
      const int64_t n = projection == kDown ? x_.cols : width;
      const int64_t k = projection == kDown ? width : x_.cols;
      if (view.n() != n || view.k() != k) {
        refuse("expert ", expert, " has a weight of shape [", view.n(), ", ", view.k(),
               "]; x with ", x_.cols, " features and the other weights need [", n, ", ", k, "]");
      }
    }
  }

  ConstMatrix bias_of(const Group& group, Projection projection) const {
    return rows_of(experts_.biases[projection], group.expert, group.expert + 1);
  }

  Layer layer_of(const Group& group, Projection projection) const {
    Layer layer;
    layer.weights[0] = &group.weights[projection];
    layer.biases[0] = bias_of(group, projection);
    layer.row_begin = group.begin;
    layer.row_end = group.end;
    return layer;
  }

  Job job_of(const ConstMatrix& x, const std::vector<Layer>& layers) const {
    Job job;
    job.x = x;
    job.layers = layers.data();
    job.layer_count = static_cast<int>(layers.size());
    job.y_dtype = x_.dtype;
    job.precision = options_.precision;
    job.batch_invariant = options_.batch_invariant;
    job.threads = options_.threads;
    return job;
  }

  void run_gate_and_up(const Matrix& hidden) const {
    GateStore store{program::host_stages(), experts_.gate, hidden};
    std::vector<Layer> layers;
    for (const Group& group : groups_) {
      Layer& layer = layers.emplace_back(layer_of(group, kGate));
      layer.weights[1] = &group.weights[kUp];
      layer.biases[1] = bias_of(group, kUp);
      layer.store = store_gated;
      layer.context = &store;
    }
    Job job = job_of(x_, layers);
    job.row_index = tokens_.data();
    job.index_count = hidden.rows;
    run(job);
  }

  void run_down(const Matrix& hidden, const Matrix& parts) const {
    std::vector<Layer> layers;
    for (const Group& group : groups_) {
      layers.emplace_back(layer_of(group, kDown)).y = rows_of(parts, group.begin, group.end);
    }
    run(job_of(hidden, layers));
  }

  void sum_parts(const Matrix& parts, const Matrix& y) const {
    const int64_t top_k = routing_.index.cols;
    std::vector<const float*> terms(row_of_slot_.size());
    std::vector<float> weights(row_of_slot_.size());
    const int threads = parts.rows * parts.cols < kParallelSumValues ? 1 : options_.threads;
    parallel_for(y.rows, threads, [&](int64_t token) {
      const int64_t first = token * top_k;
      int32_t count = 0;
      for (int64_t slot = 0; slot < top_k; ++slot) {
        const int64_t row = row_of_slot_[first + slot];
        if (row < 0) continue;
        terms[first + count] = static_cast<const float*>(parts.data) + row * parts.cols;
        weights[first + count++] = load_float(routing_.weights, token, slot);
      }
      std::byte* const out = address_of(y, token, 0);
      if (count == 0) {
        std::memset(out, 0, y.cols * size_of(y.dtype));
      } else {
        stages_.reduce(&terms[first], &weights[first], count, y.cols, out, y.dtype);
      }
    });
  }

  ConstMatrix x_;
  Routing routing_;
  const Experts& experts_;
  const Options& options_;
  const kernel::DataStages& stages_;
  std::vector<Group> groups_;
  std::vector<int64_t> tokens_;       // of each sorted row
  std::vector<int64_t> row_of_slot_;  // or -1
};

void check(const ConstMatrix& x, const Routing& routing, const Experts& experts, const Matrix& y) {
  const ConstMatrix &packed = experts.packed, &extents = experts.extents;
  if (packed.dtype != DType::kUInt8 || packed.rows != 1 || packed.col_stride != 1) {
    refuse("packed must be a contiguous uint8 vector");
  }
  if (extents.dtype != DType::kInt64 || extents.cols != int64_t{2} * kProjections) {
    refuse("extents has shape ", shape_of(extents), "; it must be int64 [experts, 6]");
  }
  check_view("x", x);
  check_activation_type("x", x.dtype);
  check_output("y", y);
  check_activation_type("y", y.dtype);
  if (y.rows != x.rows || y.cols != x.cols || (y.cols > 1 && y.col_stride != 1)) {
    refuse("y has shape ", shape_of(y), "; it needs contiguous rows and x's shape ", shape_of(x));
  }
  const auto& [index, weights] = routing;
  check_view("top_k_index", index);
  check_view("top_k_weights", weights);
  if (is_float(index.dtype) || !is_float(weights.dtype)) {
    refuse("top_k_index and top_k_weights have dtypes ", name_of(index.dtype), " and ",
           name_of(weights.dtype), "; they must be integers and floats");
  }
  if (index.rows != x.rows || weights.rows != x.rows || weights.cols != index.cols) {
    refuse("top_k_index and top_k_weights have shapes ", shape_of(index), " and ",
           shape_of(weights), "; both must be [", x.rows, ", top k]");
  }
  for (const ConstMatrix& bias : experts.biases) {
    if (bias.present() && bias.rows != experts.count()) {
      refuse("a bias has shape ", shape_of(bias), "; it must be [", experts.count(), ", N]");
    }
  }
}

}  // namespace

// Asked only for routed experts, so that a call's cost does not grow with their count.
WeightView weight_of(const Experts& experts, int64_t expert, Projection projection) {
  const int64_t start = load_integer(experts.extents, expert, int64_t{2} * projection);
  const int64_t size = load_integer(experts.extents, expert, int64_t{2} * projection + 1);
  if (start < 0 || size < 0 || size > experts.packed.cols - start) {
    refuse("extents gives expert ", expert, " ", size, " bytes from byte ", start, "; packed has ",
           experts.packed.cols);
  }
  return {address_of(experts.packed, 0, start), static_cast<size_t>(size)};
}

program::Gate gate_named(std::string_view name, float alpha, float limit) {
  if (name == "silu") return {1, INFINITY, 0};
  if (name == "clamped_swiglu") return {alpha, limit, 1};
  if (name == "gelu_tanh") return {program::kGeluLinear, INFINITY, 0, program::kGeluCubic};
  refuse("activation is '", name, "'; it must be 'silu', 'gelu_tanh' or 'clamped_swiglu'");
}

void run_experts(const ConstMatrix& x, const Routing& routing, const Experts& experts,
                 const Matrix& y, const Options& options) {
  check(x, routing, experts, y);
  if (x.cols == 0) return;
  const int64_t token_bytes = std::max<int64_t>(routing.index.cols, 1) * x.cols * 4;
  const int64_t step = std::max<int64_t>(kMaxPartBytes / token_bytes, 1);
  for (int64_t begin = 0; begin < x.rows; begin += step) {
    const int64_t end = std::min(begin + step, x.rows);
    const Routing own{rows_of(routing.index, begin, end), rows_of(routing.weights, begin, end)};
    Batch(rows_of(x, begin, end), own, experts, options).run_into(rows_of(y, begin, end));
  }
}

}  // namespace woq
