#include "program/product.h"

#include <algorithm>

#include "program/executor.h"
#include "runtime/run.h"
#include "weight/elements.h"

namespace woq::program {
namespace {

// A piece of a tile has at most this many values, so that it stays in L1 through the instructions.
constexpr int64_t kPieceValues = 1024;

struct Finishing {
  const ProductStep& step;
  const int64_t* arguments;
  const Stages& stages;
};

void finish_piece(const Finishing& how, const FinishedTile& piece) {
  alignas(kernel::kLineBytes) std::byte buffers[ProductStep::kMostBuffers][4 * kPieceValues];
  const auto weights = static_cast<int64_t>(how.step.linears.size());
  const auto sums = [&](int64_t weight) {
    return Strided{reinterpret_cast<std::byte*>(piece.values[weight]), 4 * piece.ld, 4,
                   DType::kFloat32};
  };
  const auto part_of = [&](const Operand& operand) -> Strided {
    const int64_t row_stride = operand.strides[0], col_stride = operand.strides[1];
    if (operand.place == Place::kConstant) return {constant_of(operand), 0, 0, operand.dtype};
    if (operand.place == Place::kArgument) {
      return {address_of(operand, how.arguments) + piece.row * row_stride + piece.col * col_stride,
              row_stride, col_stride, operand.dtype};
    }
    if (operand.offset < weights && operand.dtype == DType::kFloat32) return sums(operand.offset);
    const int64_t size = size_of(operand.dtype);
    return {buffers[operand.offset], piece.cols * size, size, operand.dtype};
  };
  for (int64_t weight = 0; weight < weights; ++weight) {
    const Operand& y = how.step.linears[weight].y;
    if (y.dtype == DType::kFloat32) continue;
    how.stages.compute({Operation::copy, 1, piece.rows, piece.cols, part_of(y), {sums(weight)}});
  }
  for (const Instruction& one : how.step.epilogue) {
    Elements elements{one.operation, one.operand_count, piece.rows,
                      piece.cols,    part_of(one.out),  {}};
    std::transform(one.operands, one.operands + one.operand_count, elements.operands, part_of);
    how.stages.compute(elements);
  }
}

void finish_tile(void* context, const FinishedTile& tile) {
  const auto& how = *static_cast<const Finishing*>(context);
  const int64_t cols = std::min(tile.cols, kPieceValues), rows = kPieceValues / cols;
  for (int64_t row = 0; row < tile.rows; row += rows) {
    for (int64_t col = 0; col < tile.cols; col += cols) {
      FinishedTile piece{{},
                         tile.ld,
                         tile.row + row,
                         tile.col + col,
                         std::min(rows, tile.rows - row),
                         std::min(cols, tile.cols - col)};
      for (size_t i = 0; i < how.step.linears.size(); ++i) {
        piece.values[i] = tile.values[i] + row * tile.ld + col;
      }
      finish_piece(how, piece);
    }
  }
}

}  // namespace

void ProductRunner::run_step(const ProductStep& step, const int64_t* arguments,
                             const Stages& stages, int threads) {
  Finishing finishing{step, arguments, stages};
  const bool fused = !step.epilogue.empty();
  weights_.clear();
  for (const ProductStep::Linear& linear : step.linears) {
    weights_.emplace_back(address_of(linear.packed, arguments), linear.packed.sizes[1]);
  }
  layers_.assign(fused ? 1 : weights_.size(), {});
  for (size_t i = 0; i < weights_.size(); ++i) {
    Layer& layer = layers_[fused ? 0 : i];
    layer.weights[fused ? i : 0] = &weights_[i];
    layer.biases[fused ? i : 0] = matrix_of(step.linears[i].bias, arguments);
    layer.y = matrix_of(step.linears[i].y, arguments);
  }
  if (fused) {
    layers_[0].store = finish_tile;
    layers_[0].context = &finishing;
  }
  Job job;
  job.x = matrix_of(step.x, arguments);
  job.layers = layers_.data();
  job.layer_count = static_cast<int>(layers_.size());
  job.y_dtype = step.linears[0].y.dtype;
  job.precision = step.arithmetic.precision;
  job.batch_invariant = step.arithmetic.batch_invariant;
  job.threads = threads;
  run(job);
}

}  // namespace woq::program
