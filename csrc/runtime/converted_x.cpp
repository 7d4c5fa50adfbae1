#include "runtime/converted_x.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "plan/numerics.h"
#include "runtime/prefetch.h"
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

kernel::Conversion conversion_for(const Setup& setup) {
  const Numerics& numerics = setup.plan.numerics;
  return {numerics.strip,
          info_of(setup.problem.format).bits == 8 ? 4 : 8,
          setup.stages.bias,
          setup.stages.unit,
          setup.stages.reach,
          numerics.guard_ratio,
          numerics.power_of_two,
          numerics.checks_sums,
          applies_offsets(setup.problem, *numerics.engine)};
}

}  // namespace

void prefetch_x(const Setup& setup, int64_t job_row, int segment) {
  const Job& job = setup.job;
  if (job.mxfp4_x != nullptr || job.x.col_stride != 1 || setup.problem.reordered) return;
  const int64_t row = job.row_index != nullptr ? job.row_index[job_row] : job_row;
  const int64_t size = size_of(job.x.dtype);
  prefetch_bytes(address_of(job.x, row, 0), setup.segment_start(segment) * size,
                 setup.segment_depth(segment) * size);
}

void read_x(const Setup& setup, int64_t job_row, int segment, float* out) {
  const Job& job = setup.job;
  const int64_t row = job.row_index != nullptr ? job.row_index[job_row] : job_row;
  const int64_t first = setup.segment_start(segment);
  const int64_t depth = setup.segment_depth(segment);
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
  how_ = conversion_for(setup);
  strips_at_ = numerics.segment * numerics.engine->value_bytes;
  const int64_t row_bytes =
      strips_at_ + numerics.segment / numerics.strip * int64_t{sizeof(kernel::XStrip)};
  // Twice an odd number of lines spreads the 32 rows of two tiles evenly over L1's 64 sets.
  const bool tiles = numerics.engine->uses_tiles();
  lda_ = tiles ? 2 * odd_lines(row_bytes / 2) : odd_lines(row_bytes);
  const int64_t pieces = rows * numerics.segments;
  rows_of_x_ = shared.add<std::byte>((pieces + (tiles ? kernel::kTileRows - 1 : 0)) * lda_);
  leftovers_ = shared.add<Leftovers>(pieces);
  checks_ = shared.add<kernel::RowCheck>(how_.surveys ? pieces : 0);
  outliers_ = sparse.add<kernel::Outlier>(pieces * numerics.segment);
  widened_ = per_thread.add<float>(numerics.segment);
  found_ = per_thread.add<kernel::Outlier>(numerics.segment);
}

bool ConvertedX::serves(const Setup& other) const {
  const auto fields = [](const Setup& setup) {
    const Numerics& numerics = setup.plan.numerics;
    const kernel::Conversion how = conversion_for(setup);
    return std::tuple(numerics.engine, setup.problem.depth, how.strip, how.codes_per_word, how.bias,
                      how.unit, how.reach, how.guard_ratio, how.power_of_two, how.surveys,
                      how.has_offsets);
  };
  return !setup_.problem.reordered && !other.problem.reordered && fields(setup_) == fields(other);
}

void ConvertedX::convert(int64_t job_row, int64_t row, int segment,
                         std::byte* thread_scratch) const {
  const int32_t depth = setup_.segment_depth(segment);
  const int64_t at = index(row, segment);
  float* widened = widened_.in(thread_scratch);
  read_x(setup_, job_row, segment, widened);
  if (job_row + 1 < setup_.job.rows()) prefetch_x(setup_, job_row + 1, segment);
  std::byte* values = rows_of_x_.in(shared_) + at * lda_;
  auto* strips = reinterpret_cast<kernel::XStrip*>(values + strips_at_);
  // Found on this thread's own memory, so that `sparse` stays untouched if there are few.
  kernel::Outlier* const found = found_.in(thread_scratch);
  Leftovers& left = leftovers_.in(shared_)[at];
  const auto [count, check] = setup_.stages.convert(widened, depth, how_, values, strips, found);
  left = {count, {}};
  if (how_.surveys) checks_.in(shared_)[at] = check;
  std::copy_n(found, count, count <= Leftovers::kNear ? left.near : outliers(row, segment));
}

}  // namespace woq
