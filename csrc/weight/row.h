// One row of W, packed or in place.
#ifndef WOQ_WEIGHT_ROW_H_
#define WOQ_WEIGHT_ROW_H_

#include "weight/codes.h"
#include "weight/view.h"

namespace woq {

class WeightRow {
 public:
  WeightRow(const WeightView& weight, int64_t n);

  // The codes of `wanted` slots from `first_slot`, or as many as there are before the depth. Both
  // are multiples of 32. Returns the number of octets.
  int64_t read_codes(int64_t first_slot, int64_t wanted, Octet* out) const;

  // As a matrix of one row, with a column a group.
  const ConstMatrix& parameter(int index) const { return parameters_[index]; }

  // An element of a part of the blocks, counted along the row: a half's bits, or a byte's.
  uint16_t part(BlockPart part, int64_t index) const;

  // The values of `count` slots below K or, with g_idx, below the depth. Padding gets any value.
  void dequantize(int64_t first_slot, int64_t count, float* out) const;

 private:
  struct Group {
    float scale;
    float zero;
    float offset;
  };

  Group group(int64_t index) const;
  Group block_group(int64_t index) const;

  const WeightView& weight_;
  const FormatInfo& format_;
  int64_t n_;
  ConstMatrix parameters_[kParameters];
};

}  // namespace woq

#endif  // WOQ_WEIGHT_ROW_H_
