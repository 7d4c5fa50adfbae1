// Presents one segment of some panels of a weight, packed or in place, as a BTile.
#ifndef WOQ_RUNTIME_WEIGHT_READER_H_
#define WOQ_RUNTIME_WEIGHT_READER_H_

#include "runtime/scratch.h"
#include "runtime/setup.h"

namespace woq {

// Some panels of one segment of a weight.
struct WeightPiece {
  const WeightView& weight;
  int64_t col;
  int32_t panels;
  int segment;
};

class WeightReader {
 public:
  WeightReader(const Setup& setup, ScratchLayout& per_thread);

  // `continues` says that the thread's last read was the previous segment of the same panels.
  kernel::GroupTile read_groups(const WeightPiece& piece, bool continues, std::byte* scratch) const;

  // Points `b` at the codes, of which those from k to k + depth in the segment are sure to be
  // there.
  void read_codes(const WeightPiece& piece, int32_t k, int32_t depth, std::byte* scratch,
                  kernel::BTile& b) const;

  // The same for one k of one panel, of a weight that is in place and packs by transposing.
  void read_one_code(const WeightPiece& piece, int32_t panel, int32_t k, std::byte* scratch,
                     kernel::BTile& b) const;

 private:
  void read_parameter(const WeightPiece& piece, int parameter, int64_t spans,
                      std::byte* scratch) const;
  void read_blocks(const WeightPiece& piece, int64_t groups, std::byte* scratch) const;

  const Setup& setup_;
  int32_t span_;
  int64_t floats_per_panel_;
  int64_t gathered_panel_bytes_ = 0;
  Slot<float> parameters_[kParameters];
  Slot<std::byte> gathered_parameter_;
  Slot<std::byte> gathered_codes_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_WEIGHT_READER_H_
