// A chunk of rows of x in the engine's arithmetic, shared by all threads, stored by segment.
#ifndef WOQ_RUNTIME_CONVERTED_X_H_
#define WOQ_RUNTIME_CONVERTED_X_H_

#include "runtime/scratch.h"
#include "runtime/setup.h"

namespace woq {

class ConvertedX {
 public:
  // Any value may turn out an outlier, but few do: `sparse` is memory that is seldom touched.
  ConvertedX(const Setup& setup, int64_t rows, ScratchLayout& shared, ScratchLayout& sparse,
             ScratchLayout& per_thread);

  void bind(std::byte* shared, std::byte* sparse) {
    shared_ = shared;
    sparse_ = sparse;
  }

  // Converts one segment of a row of the job into row `row` of the chunk.
  void convert(int64_t job_row, int64_t row, int segment, std::byte* thread_scratch) const;

  kernel::ATile tile(int64_t row, int segment) const {
    const std::byte* values = rows_of_x_.in(shared_) + index(row, segment) * lda_;
    return {values, values + blocks_at_, lda_};
  }

  int32_t outlier_count(int64_t row, int segment) const {
    return counts_.in(shared_)[index(row, segment)];
  }

  kernel::Outlier* outliers(int64_t row, int segment) const {
    return outliers_.in(sparse_) + index(row, segment) * setup_.plan.numerics.segment;
  }

 private:
  int64_t index(int64_t row, int segment) const { return segment * rows_ + row; }

  const Setup& setup_;
  kernel::Conversion how_;
  int64_t rows_;
  int64_t lda_;
  int64_t blocks_at_;  // bytes into a row
  Slot<std::byte> rows_of_x_;
  Slot<int32_t> counts_;
  Slot<kernel::Outlier> outliers_;
  Slot<float> widened_;
  std::byte* shared_ = nullptr;
  std::byte* sparse_ = nullptr;
};

// Reads `count` elements of a row as fp32, and pads them with zeros to a multiple of kStep.
void read_as_fp32(const kernel::DataStages& data, const ConstMatrix& matrix, int64_t row,
                  int64_t col, int64_t count, float* out);

}  // namespace woq

#endif  // WOQ_RUNTIME_CONVERTED_X_H_
