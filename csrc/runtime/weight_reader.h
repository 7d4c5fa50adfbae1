// Presents one segment of some panels of a weight, packed or in place, as a BTile.
#ifndef WOQ_RUNTIME_WEIGHT_READER_H_
#define WOQ_RUNTIME_WEIGHT_READER_H_

#include "runtime/scratch.h"
#include "runtime/setup.h"

namespace woq {

class WeightReader {
 public:
  WeightReader(const Setup& setup, ScratchLayout& per_thread);

  // `continues` says that the thread's last read was the previous segment of the same panels.
  kernel::BTile read(const WeightView& weight, int64_t col, int32_t panels, int segment,
                     bool continues, std::byte* scratch) const;

 private:
  void read_parameter(const WeightView& weight, int parameter, int64_t col, int64_t first_span,
                      int64_t spans, float* out, std::byte* scratch) const;

  const Setup& setup_;
  int32_t span_;
  int64_t floats_per_panel_;
  Slot<float> parameters_[kParameters];
  Slot<std::byte> gathered_parameter_;
  Slot<std::byte> gathered_codes_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_WEIGHT_READER_H_
