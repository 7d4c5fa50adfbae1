// The streaming kernel multiplies a few rows by whole panels of a packed weight. It applies the
// scales as they are stored, so that no other pass stands between two reads of memory. Its sums
// have the bits of its engine's other kernels.
#ifndef WOQ_STREAM_CONTRACT_H_
#define WOQ_STREAM_CONTRACT_H_

#include <woq/types.h>

#include "block_contract.h"
#include "contract.h"

namespace woq::kernel {

inline constexpr int kStreamStep = 32;        // K is a multiple of this
inline constexpr int kMostStreamPanels = 32;  // a bit for each

struct StreamProduct {
  // Of the first segment. Those of each later one are `segment_rows` rows further on.
  ATile a;
  const RowCheck* checks;  // null if the sums are not checked
  int64_t segment_rows;

  const std::byte* b;      // the first panel
  const std::byte* b_end;  // of the whole weight: nothing after it is prefetched
  int64_t panel_bytes;
  int64_t part_at[kBlockParts];  // bytes into a panel; kBlockScales has any format's scales
  DType scale_dtype;             // fp32, bf16 or fp16, where the format leaves it open
  int32_t group_shift;           // k >> group_shift is the group, where the format leaves it open

  // Set to the sums of the first segment. Those of each later one are `segment_floats` further on.
  CTile c;
  int64_t segment_floats;
  // For each segment, gets a bit for each panel in which CheckStages would find a suspect.
  uint32_t* suspect_panels;

  int32_t rows;
  int32_t panels;
  int32_t depth;
  int32_t segment;
  int32_t strip;  // as in Product
  bool prefetches_to_l1;
};

using StreamKernel = void (*)(const StreamProduct& product);

}  // namespace woq::kernel

#endif  // WOQ_STREAM_CONTRACT_H_
