#include "decoder/blocks.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/refuse.h"
#include "decoder/stages.h"
#include "runtime/run.h"

namespace woq::decoder {
namespace {

// Rows that go through a block together. It bounds the scratch memory, whose pages then stay
// mapped: faulting in those of a long prompt anew, in each layer, costs as much as its norms.
constexpr int64_t kBlockRows = 1024;
// Below this many values, a parallel region costs more than it saves.
constexpr int64_t kParallelFrom = int64_t{1} << 16;

thread_local Arena normed_arena(/*huge_pages=*/true);
thread_local Arena gated_arena(/*huge_pages=*/true);

Matrix scratch(Arena& arena, DType dtype, int64_t rows, int64_t cols) {
  return {arena.reserve(rows * cols * size_of(dtype)), dtype, rows, cols};
}

template <typename Void>
BasicMatrix<Void> block_of(BasicMatrix<Void> matrix, int64_t first_row) {
  matrix.data = address_of(matrix, first_row, 0);
  matrix.rows = std::min(kBlockRows, matrix.rows - first_row);
  return matrix;
}

template <typename Fn>
void for_rows(const ConstMatrix& matrix, int threads, const Fn& fn) {
  parallel_for(matrix.rows, matrix.rows * matrix.cols < kParallelFrom ? 1 : threads, fn);
}

ConstMatrix normed(const ConstMatrix& x, const Norm& norm, int threads) {
  const Matrix y = scratch(normed_arena, x.dtype, x.rows, x.cols);
  rms_norm(x, norm, y, threads);
  return y;
}

Layer layer_of(const Linear& linear) {
  Layer layer;
  layer.weights[0] = &linear.weight;
  layer.biases[0] = linear.bias;
  return layer;
}

Job job_of(const ConstMatrix& x, const Layer* layers, int count, const Options& options) {
  Job job;
  job.x = x;
  job.layers = layers;
  job.layer_count = count;
  job.y_dtype = x.dtype;
  job.precision = options.precision;
  job.batch_invariant = options.batch_invariant;
  job.threads = options.threads;
  return job;
}

struct Store {
  const Stages& stages;
  Matrix y;
  ConstMatrix residual;
};

void store_sum(void* context, const FinishedTile& tile) {
  const auto& [stages, y, residual] = *static_cast<const Store*>(context);
  for (int64_t i = 0; i < tile.rows; ++i) {
    stages.add(tile.values[0] + i * tile.ld, address_of(residual, tile.row + i, tile.col),
               tile.cols, address_of(y, tile.row + i, tile.col), y.dtype);
  }
}

void store_gated(void* context, const FinishedTile& tile) {
  const Store& store = *static_cast<const Store*>(context);
  for (int64_t i = 0; i < tile.rows; ++i) {
    store.stages.gate(tile.values[0] + i * tile.ld, tile.values[1] + i * tile.ld, tile.cols,
                      address_of(store.y, tile.row + i, tile.col), store.y.dtype);
  }
}

}  // namespace

void rms_norm(const ConstMatrix& x, const Norm& norm, const Matrix& y, int threads) {
  const Stages& stages = host_stages();
  for_rows(x, threads, [&](int64_t row) {
    stages.rms_norm(address_of(x, row, 0), address_of(norm.weight, 0, 0), norm.epsilon, x.cols,
                    address_of(y, row, 0), x.dtype);
  });
}

void project_heads(const ConstMatrix& x, const Norm& norm, const std::array<Linear, 3>& linears,
                   const std::array<Norm, 2>& head_norms, const Angles& angles,
                   const std::array<Matrix, 3>& y, const Options& options) {
  const Stages& stages = host_stages();
  const int64_t size = angles.cos.cols;
  for (int64_t first = 0; first < x.rows; first += kBlockRows) {
    Layer layers[3];
    for (int i = 0; i < 3; ++i) {
      layers[i] = layer_of(linears[i]);
      layers[i].y = block_of(y[i], first);
    }
    const ConstMatrix input = normed(block_of(x, first), norm, options.threads);
    run(job_of(input, layers, 3, options));

    for_rows(layers[0].y, options.threads, [&](int64_t row) {
      const int64_t position = (first + row) % angles.cos.rows;
      for (int i = 0; i < 2; ++i) {
        const Norm& own = head_norms[i];
        for (int64_t col = 0; own.weight.present() && col < y[i].cols; col += size) {
          std::byte* head = address_of(layers[i].y, row, col);
          stages.rms_norm(head, address_of(own.weight, 0, 0), own.epsilon, size, head, x.dtype);
        }
        stages.rotate(address_of(layers[i].y, row, 0), y[i].cols / size, size,
                      address_of(angles.cos, position, 0), address_of(angles.sin, position, 0),
                      x.dtype);
      }
    });
  }
}

void add_linear(const ConstMatrix& x, const Linear& linear, const ConstMatrix& residual,
                const Matrix& y, const Options& options) {
  if (linear.weight.n() != y.cols) {
    refuse("the weight has N=", linear.weight.n(), "; the residual has ", y.cols, " columns");
  }
  Store store{host_stages(), y, residual};
  Layer layer = layer_of(linear);
  layer.store = store_sum;
  layer.context = &store;
  run(job_of(x, &layer, 1, options));
}

void add_gated_mlp(const ConstMatrix& x, const Norm& norm, const std::array<Linear, 3>& linears,
                   const Matrix& y, const Options& options) {
  const auto& [gate, up, down] = linears;
  for (int64_t first = 0; first < x.rows; first += kBlockRows) {
    const ConstMatrix block = block_of(x, first);
    Store store{host_stages(), scratch(gated_arena, x.dtype, block.rows, gate.weight.n()), {}};
    Layer layer = layer_of(gate);
    layer.weights[1] = &up.weight;
    layer.biases[1] = up.bias;
    layer.store = store_gated;
    layer.context = &store;
    run(job_of(normed(block, norm, options.threads), &layer, 1, options));
    add_linear(store.y, down, block, block_of(y, first), options);
  }
}

void route(const ConstMatrix& x, const ConstMatrix& router, bool among_chosen, const Matrix& index,
           const Matrix& weights, int threads) {
  const Stages& stages = host_stages();
  const int64_t experts = router.rows;
  std::vector<float> scores(x.rows * experts);
  for_rows(router, threads, [&](int64_t expert) {
    for (int64_t row = 0; row < x.rows; ++row) {
      scores[row * experts + expert] =
          stages.dot(address_of(x, row, 0), address_of(router, expert, 0), x.cols, x.dtype);
    }
  });
  std::vector<int64_t> order(experts);
  for (int64_t row = 0; row < x.rows; ++row) {
    const float* own = &scores[row * experts];
    // A NaN ranks first, which keeps the order strict and makes every weight NaN.
    const auto rank = [&](int64_t i) {
      return std::pair(std::isnan(own[i]) ? INFINITY : own[i], -i);
    };
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + index.cols, order.end(),
                      [&](int64_t a, int64_t b) { return rank(a) > rank(b); });
    const auto share = [&](int64_t place) { return std::exp(own[order[place]] - own[order[0]]); };
    float total = 0;
    for (int64_t place = 0; place < (among_chosen ? index.cols : experts); ++place)
      total += share(place);
    for (int64_t place = 0; place < index.cols; ++place) {
      static_cast<int64_t*>(index.data)[row * index.cols + place] = order[place];
      static_cast<float*>(weights.data)[row * index.cols + place] = share(place) / total;
    }
  }
}

}  // namespace woq::decoder
