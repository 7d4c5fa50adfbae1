// Chooses the parts and the codes of the blocks of one row, each to nearest.
#ifndef WOQ_WEIGHT_QUANTIZE_BLOCKS_H_
#define WOQ_WEIGHT_QUANTIZE_BLOCKS_H_

#include <cstdint>

#include "weight/codes.h"

namespace woq {

// The scale that a row of `count` finite weights has beside its blocks, if the format takes one.
float row_scale_for(const float* weights, int64_t count);

// `weights` are finite, and padded with zeros to whole blocks. Writes one code for each of them.
// Returns false if the scale or the offset of a block is too large for a half.
bool quantize_blocks(const FormatInfo& format, const float* weights, int64_t k, float row_scale,
                     const PlainRowWriter& parts, int32_t* codes);

}  // namespace woq

#endif  // WOQ_WEIGHT_QUANTIZE_BLOCKS_H_
