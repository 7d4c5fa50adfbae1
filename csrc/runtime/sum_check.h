// Rounding x to 16-bit integers costs each value a part of its block's largest. That is small
// beside the result, unless the large values meet zeros of W, as in a pruned layer, or cancel. No
// look at x alone can tell, but the sums can: where all of a panel's are small beside the noise
// that the rounding should have made, that row of the panel is multiplied again in fp32.
#ifndef WOQ_RUNTIME_SUM_CHECK_H_
#define WOQ_RUNTIME_SUM_CHECK_H_

#include "runtime/converted_x.h"

namespace woq {

class SumCheck {
 public:
  SumCheck(const Setup& setup, const ConvertedX& x, ScratchLayout& per_thread);

  // `product` is one segment of a tile, with its sums finished.
  bool finds_loss(int64_t chunk_row, int segment, const kernel::Product& product,
                  std::byte* scratch) const;

  // After finds_loss, with all of the product's codes in place.
  void mend(int64_t job_row, int64_t chunk_row, int segment, const kernel::Product& product,
            std::byte* scratch) const;

 private:
  float noise_of(int64_t chunk_row, int segment) const;

  const Setup& setup_;
  const ConvertedX& x_;
  float margin_ = 0;  // 0 where there is no check
  Slot<float> sizes_;
  Slot<float> widened_;
  Slot<std::byte> values_;
  Slot<kernel::XBlock> blocks_;
  Slot<kernel::Outlier> outliers_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_SUM_CHECK_H_
