// One row of W, packed or in place.
#ifndef WOQ_WEIGHT_ROW_H_
#define WOQ_WEIGHT_ROW_H_

#include "weight/view.h"

namespace woq {

class WeightRow {
 public:
  WeightRow(const WeightView& weight, int64_t n);

  uint8_t byte(int64_t index) const {
    return codes_[(index >> 2) * word_stride_ + (index & 3) * byte_stride_];
  }

  uint8_t code(int64_t slot) const {
    return bits_ == 8 ? byte(slot) : (byte(slot >> 1) >> (4 * (slot & 1))) & 15;
  }

  // As a matrix of one row, with a column a group.
  const ConstMatrix& parameter(int index) const { return parameters_[index]; }

  // The values of `count` slots below K or, with g_idx, below the depth. Padding gets any value.
  void dequantize(int64_t first_slot, int64_t count, float* out) const;

 private:
  struct Group {
    float scale;
    float zero;
    float offset;
  };

  Group group(int64_t index) const;

  const WeightView& weight_;
  int bits_;
  const uint8_t* codes_;
  int64_t word_stride_;
  int64_t byte_stride_;
  ConstMatrix parameters_[kParameters];
};

}  // namespace woq

#endif  // WOQ_WEIGHT_ROW_H_
