// Chooses the scale, the zero point and the codes of one group of weights.
#ifndef WOQ_WEIGHT_QUANTIZE_GROUP_H_
#define WOQ_WEIGHT_QUANTIZE_GROUP_H_

#include <array>
#include <cstdint>

#include "base/format.h"

namespace woq {

struct GroupResult {
  float scale = 0;  // exact in the stored type; for MXFP4, the E8M0 byte
  int zero = 0;
};

class GroupQuantizer {
 public:
  // Groups are padded with zeros, which every format holds exactly, to a multiple of this.
  static constexpr int64_t kPadding = 16;

  GroupQuantizer(const FormatInfo& format, bool symmetric, bool bf16_scales);

  // Writes one code for each of the `count` finite `weights`.
  GroupResult operator()(const float* weights, int64_t count, int32_t* codes) const;

 private:
  GroupResult to_int8(const float* weights, int64_t count, int32_t* codes) const;
  GroupResult to_e4m3(const float* weights, int64_t count, int32_t* codes) const;
  GroupResult to_narrow(const float* weights, int64_t count, int32_t* codes) const;
  GroupResult to_mxfp4(const float* weights, int64_t count, int32_t* codes) const;
  GroupResult to_nf4(const float* weights, int64_t count, int32_t* codes) const;

  // The nearest scale that can be stored or, with `outward`, the nearest that is no smaller.
  float storable(float scale, bool outward = false) const;

  const FormatInfo& format_;
  bool symmetric_;
  bool bf16_scales_;
  std::array<float, 15> thresholds_ = {};  // a table format's code counts those below the value
};

}  // namespace woq

#endif  // WOQ_WEIGHT_QUANTIZE_GROUP_H_
