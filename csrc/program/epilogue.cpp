// woq_linear with an activation and a residual, which the stages of loops apply to each tile.
#include <woq/linear.h>

#include <iterator>
#include <tuple>

#include "program/stages.h"
#include "runtime/linear.h"
#include "weight/check.h"
#include "weight/elements.h"

namespace woq {
namespace {

using program::Operation;
using program::Strided;

// By Activation. ReLU is the maximum with a second operand of zero.
constexpr Operation kOperations[] = {Operation::copy,      Operation::maximum, Operation::gelu,
                                     Operation::gelu_tanh, Operation::silu,    Operation::sigmoid,
                                     Operation::tanh};

void check_epilogue(const Epilogue& epilogue, const ConstMatrix& y) {
  if (static_cast<size_t>(epilogue.activation) >= std::size(kOperations)) {
    refuse("activation is ", static_cast<int>(epilogue.activation),
           ", which this release does not know");
  }
  const ConstMatrix& residual = epilogue.residual;
  if (!residual.present()) return;
  check_view("residual", residual);
  check_activation_type("residual", residual.dtype);
  if (residual.rows != y.rows || residual.cols != y.cols) {
    refuse("residual has shape ", shape_of(residual), "; it needs that of y, ", shape_of(y));
  }
  const auto placement = [](const ConstMatrix& m) {
    return std::tuple(m.data, m.dtype, m.rows > 1 ? m.row_stride : 0,
                      m.cols > 1 ? m.col_stride : 0);
  };
  if (ranges_meet(y, residual) && placement(y) != placement(residual)) {
    refuse("y overlaps residual; it needs memory of its own, or to be the same view");
  }
}

Strided part_of(const ConstMatrix& m, const FinishedTile& tile) {
  // The stride of a single row or column may be anything, and so could overflow.
  const int64_t size = size_of(m.dtype);
  return {const_cast<std::byte*>(address_of(m, tile.row, tile.col)),
          m.rows > 1 ? m.row_stride * size : 0, m.cols > 1 ? m.col_stride * size : size, m.dtype};
}

struct Store {
  const program::Stages& stages;
  const Epilogue& epilogue;
  const Matrix& y;
};

void store_tile(void* context, const FinishedTile& tile) {
  const auto& [stages, epilogue, y] = *static_cast<const Store*>(context);
  float zero = 0;
  const Strided zeros{reinterpret_cast<std::byte*>(&zero), 0, 0, DType::kFloat32};
  const Strided sums{reinterpret_cast<std::byte*>(tile.values[0]), tile.ld * 4, 4, DType::kFloat32};
  const Strided out = part_of(y, tile);
  const bool adds = epilogue.residual.present();
  if (epilogue.activation != Activation::kNone) {
    const Operation operation = kOperations[static_cast<int>(epilogue.activation)];
    stages.compute({operation, 2, tile.rows, tile.cols, adds ? sums : out, {sums, zeros}});
  }
  if (adds) {
    stages.compute(
        {Operation::add, 2, tile.rows, tile.cols, out, {sums, part_of(epilogue.residual, tile)}});
  }
}

void run_fused(const ConstMatrix& x, const WeightView* mxfp4_x, const WeightView& weight,
               const Matrix& y, const Options& options, const Epilogue& epilogue) {
  LinearJob linear(x, weight, y, options);
  linear.job.mxfp4_x = mxfp4_x;
  Store store{program::host_stages(), epilogue, y};
  if (epilogue.activation != Activation::kNone || epilogue.residual.present()) {
    check_job(linear.job);  // it looks at y only while there is no store
    check_epilogue(epilogue, y);
    linear.layer.store = store_tile;
    linear.layer.context = &store;
  }
  run(linear.job);
}

}  // namespace

void woq_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& y,
                const Options& options, const Epilogue& epilogue) {
  run_fused(x, nullptr, WeightView(weight), y, options, epilogue);
}

void woq_linear(const ConstMatrix& x, const QuantizedWeight& weight, const Matrix& y,
                const Options& options, const Epilogue& epilogue) {
  run_fused(x, nullptr, WeightView(weight), y, options, epilogue);
}

void woq_linear(const QuantizedWeight& x, const PackedWeight& weight, const Matrix& y,
                const Options& options, const Epilogue& epilogue) {
  const WeightView x_view(x);
  run_fused({}, &x_view, WeightView(weight), y, options, epilogue);
}

void woq_linear(const QuantizedWeight& x, const QuantizedWeight& weight, const Matrix& y,
                const Options& options, const Epilogue& epilogue) {
  const WeightView x_view(x);
  run_fused({}, &x_view, WeightView(weight), y, options, epilogue);
}

}  // namespace woq
