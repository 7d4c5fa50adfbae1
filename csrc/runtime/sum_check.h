// Rounding x to 16-bit integers costs each value a part of its strip's largest, a fold does the
// same to W, and an offset cancels a sum that was rounded to fp32. That is small beside the sum of
// |x| |w|, unless the large values of one meet only the small values of the other. Neither x nor W
// shows that alone, so each sum of a segment must show that its terms reach a floor:
//
//   1. The sum itself does, unless it cancels by chance or is lost.
//   2. If not, the terms of a few of the row's largest values nearly always do.
//   3. If not, all the terms are made in fp32. If they too fall short, their sum replaces it.
//
// Each step depends only on the sum's own row of x and column of W. For many rows there is a
// shortcut, which changes no bit: if few of a column's first weights are small, and few of a row's
// first values, step 3 is sure to pass however they meet.
#ifndef WOQ_RUNTIME_SUM_CHECK_H_
#define WOQ_RUNTIME_SUM_CHECK_H_

#include "runtime/converted_x.h"
#include "runtime/weight_reader.h"

namespace woq {

class SumCheck {
 public:
  SumCheck(const Setup& setup, const ConvertedX& x, ScratchLayout& per_thread);

  // `product` is one segment of a tile, with its sums finished. Unless `gathered`, its codes were
  // multiplied in place, and are read here as they are needed.
  void mend(int64_t job_row, int64_t chunk_row, const WeightReader& reader,
            const WeightPiece& piece, kernel::Product product, bool gathered,
            std::byte* scratch) const;

 private:
  const Setup& setup_;
  const ConvertedX& x_;
  const kernel::CheckStages* stages_ = nullptr;  // null where there is no check
  Slot<int32_t> rows_;
  Slot<float> tops_;
  Slot<kernel::Suspect> suspects_;
  Slot<float> widened_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_SUM_CHECK_H_
