#include "runtime/converted_x.h"

#include <algorithm>
#include <cstring>

#include "weight/row.h"

namespace woq {
namespace {

using kernel::kStep;

// With g_idx, x follows the order of the weight's slots.
void read_reordered(const Setup& setup, int64_t row, int64_t first_slot, int64_t depth,
                    float* out) {
  const Job& job = setup.job;
  const WeightView& weight = *job.layers[0].weights[0];
  if (job.mxfp4_x != nullptr) {
    const WeightRow values(*job.mxfp4_x, row);
    for (int64_t i = 0; i < depth; ++i) {
      const int64_t k = weight.k_of_slot(first_slot + i);
      out[i] = 0;
      if (k >= 0) values.dequantize(k, 1, out + i);
    }
    return;
  }
  const int64_t size = size_of(job.x.dtype);
  for (int64_t i = 0; i < depth; i += kStep) {
    std::byte gathered[kStep * sizeof(float)] = {};
    for (int j = 0; j < kStep; ++j) {
      const int64_t k = weight.k_of_slot(first_slot + i + j);
      if (k < 0) continue;
      const std::byte* from = address_of(job.x, row, k);
      size == 2 ? std::memcpy(gathered + 2 * j, from, 2) : std::memcpy(gathered + 4 * j, from, 4);
    }
    setup.data.widen(gathered, job.x.dtype, kStep, out + i);
  }
}

void read_x(const Setup& setup, int64_t row, int64_t first, int64_t depth, float* out) {
  const Job& job = setup.job;
  if (setup.problem.reordered) {
    read_reordered(setup, row, first, depth, out);
  } else if (job.mxfp4_x != nullptr) {
    const int64_t count = std::min(depth, job.mxfp4_x->k() - first);
    WeightRow(*job.mxfp4_x, row).dequantize(first, count, out);
    std::fill(out + count, out + depth, 0.0F);
  } else {
    const int64_t count = std::min(depth, job.x.cols - first);
    read_as_fp32(setup.data, job.x, row, first, count, out);
    std::fill(out + round_up(count, kStep), out + depth, 0.0F);
  }
}

}  // namespace

void read_as_fp32(const kernel::DataStages& data, const ConstMatrix& matrix, int64_t row,
                  int64_t col, int64_t count, float* out) {
  int64_t done = matrix.col_stride == 1 ? count / kStep * kStep : 0;
  if (done > 0) data.widen(address_of(matrix, row, col), matrix.dtype, done, out);
  for (; done < count; done += kStep) {
    std::byte gathered[kStep * sizeof(double)] = {};
    copy_elements(address_of(matrix, row, col + done), matrix.col_stride, gathered, 1,
                  std::min<int64_t>(kStep, count - done), size_of(matrix.dtype));
    data.widen(gathered, matrix.dtype, kStep, out + done);
  }
}

ConvertedX::ConvertedX(const Setup& setup, int64_t rows, ScratchLayout& shared,
                       ScratchLayout& sparse, ScratchLayout& per_thread)
    : setup_(setup), rows_(rows) {
  const Numerics& numerics = setup.plan.numerics;
  how_ = {numerics.block,       32 / info_of(setup.problem.format).bits,
          setup.stages.bias,    setup.stages.unit,
          numerics.guard_ratio, numerics.power_of_two};
  blocks_at_ = numerics.segment * numerics.engine->value_bytes;
  const int64_t row_bytes =
      blocks_at_ + numerics.segment / numerics.block * int64_t{sizeof(kernel::XBlock)};
  // Twice an odd number of lines spreads the 32 rows of two tiles evenly over L1's 64 sets.
  const bool tiles = numerics.engine->uses_tiles();
  lda_ = tiles ? 2 * odd_lines(row_bytes / 2) : odd_lines(row_bytes);
  const int64_t pieces = rows * numerics.segments;
  rows_of_x_ = shared.add<std::byte>((pieces + (tiles ? kernel::kTileRows - 1 : 0)) * lda_);
  counts_ = shared.add<int32_t>(pieces);
  outliers_ = sparse.add<kernel::Outlier>(pieces * numerics.segment);
  widened_ = per_thread.add<float>(numerics.segment);
}

void ConvertedX::convert(int64_t job_row, int64_t row, int segment,
                         std::byte* thread_scratch) const {
  const int64_t* row_index = setup_.job.row_index;
  const int32_t depth = setup_.segment_depth(segment);
  const int64_t at = index(row, segment);
  float* widened = widened_.in(thread_scratch);
  read_x(setup_, row_index != nullptr ? row_index[job_row] : job_row, setup_.segment_start(segment),
         depth, widened);
  std::byte* values = rows_of_x_.in(shared_) + at * lda_;
  auto* blocks = reinterpret_cast<kernel::XBlock*>(values + blocks_at_);
  counts_.in(shared_)[at] =
      setup_.stages.convert(widened, depth, how_, values, blocks, outliers(row, segment));
}

}  // namespace woq
