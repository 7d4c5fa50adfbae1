// A chunk of rows of x in the engine's arithmetic, shared by all threads, stored by segment.
#ifndef WOQ_RUNTIME_CONVERTED_X_H_
#define WOQ_RUNTIME_CONVERTED_X_H_

#include "runtime/scratch.h"
#include "runtime/setup.h"

namespace woq {

// What converting a segment of a row left over. Every tile reads it, so it is one cache line.
struct alignas(64) Leftovers {
  static constexpr int kNear = 4;

  int32_t outliers;
  kernel::Outlier near[kNear];  // the outliers, if there are no more than this
};

class ConvertedX {
 public:
  // Any value may turn out an outlier, but few do: `sparse` is memory that is seldom touched.
  ConvertedX(const Setup& setup, int64_t rows, ScratchLayout& shared, ScratchLayout& sparse,
             ScratchLayout& per_thread);

  void bind(std::byte* shared, std::byte* sparse) {
    shared_ = shared;
    sparse_ = sparse;
  }

  // Whether another setup of the same x would convert it alike.
  bool serves(const Setup& other) const;

  int segments() const { return setup_.plan.numerics.segments; }

  // Converts one segment of a row of the job into row `row` of the chunk.
  void convert(int64_t job_row, int64_t row, int segment, std::byte* thread_scratch) const;

  kernel::ATile tile(int64_t row, int segment) const {
    const std::byte* values = rows_of_x_.in(shared_) + index(row, segment) * lda_;
    return {values, values + strips_at_, lda_};
  }

  // From a row of one segment to the same row of the next.
  int64_t segment_rows() const { return rows_; }

  const Leftovers& leftovers(int64_t row, int segment) const {
    return leftovers_.in(shared_)[index(row, segment)];
  }

  // Those of the following rows come after it.
  const kernel::RowCheck* checks(int64_t row, int segment) const {
    return checks_.in(shared_) + index(row, segment);
  }

  // Where there are more than Leftovers holds.
  kernel::Outlier* outliers(int64_t row, int segment) const {
    return outliers_.in(sparse_) + index(row, segment) * setup_.plan.numerics.segment;
  }

 private:
  int64_t index(int64_t row, int segment) const { return segment * rows_ + row; }

  const Setup& setup_;
  kernel::Conversion how_;
  int64_t rows_;
  int64_t lda_;
  int64_t strips_at_;  // bytes into a row
  Slot<std::byte> rows_of_x_;
  Slot<Leftovers> leftovers_;
  Slot<kernel::RowCheck> checks_;
  Slot<kernel::Outlier> outliers_;
  Slot<float> widened_;
  Slot<kernel::Outlier> found_;
  std::byte* shared_ = nullptr;
  std::byte* sparse_ = nullptr;
};

// Reads a segment of a row of the job as fp32, in the order of the weight's slots.
void read_x(const Setup& setup, int64_t job_row, int segment, float* out);
void prefetch_x(const Setup& setup, int64_t job_row, int segment);

// Reads `count` elements of a row as fp32, and pads them with zeros to a multiple of kStep.
void read_as_fp32(const kernel::DataStages& data, const ConstMatrix& matrix, int64_t row,
                  int64_t col, int64_t count, float* out);

}  // namespace woq

#endif  // WOQ_RUNTIME_CONVERTED_X_H_
