// The stages that move and convert data. They depend on the ISA alone, not on the arithmetic or
// the format. None needs alignment, and none touches a byte outside the extents given.
#ifndef WOQ_DATA_CONTRACT_H_
#define WOQ_DATA_CONTRACT_H_

#include <woq/types.h>

#include "block_contract.h"
#include "contract.h"

namespace woq::kernel {

// Where packers write: the words of a BTile.
struct WordTile {
  std::byte* codes;
  int64_t ldb;
  int64_t panel_stride;
};

// How the scale and the offset of a group are stored. From kHalves on, the parts come from blocks.
enum class ScaleScheme : int32_t {
  kFloats,       // in matrices of any floating-point type
  kE8m0,         // the scale is a power of two, in a matrix of bytes
  kHalves,       // the scale is the block's
  kHalfPairs,    // and so is the offset
  kBytes,        // the scale is the block's times a signed sub-scale
  kBytePairs,    // the sub-scale has no sign; the offset is minus the block's times a sub-offset
  kNibblePairs,  // the same, with the sub-offset in the high nibble of the sub-scale
  kE4m3,         // the scale is the row's times an E4M3 sub-scale
};

// The parts of some groups of one panel, each as [...][kPanel].
struct BlockScales {
  ScaleScheme scheme;
  const std::byte* scales;  // halves, from the first group's block on; for kE4m3, the rows'
  const std::byte* offsets;
  const std::byte* sub_scales;  // from the first group on
  const std::byte* sub_offsets;
  DType row_dtype;  // of the rows' scales
  int32_t groups_per_block;
  int32_t skipped;  // groups of the first block that come before the first group
  // The decoder takes this off each value though the format does not, so the offsets give it back.
  float decoder_zero;
};

// These keep pace with a kernel for one row, so they take the widest vectors.
struct WidenStages {
  // Contiguous values of any type to fp32. `count` is a multiple of kStep.
  void (*widen)(const std::byte* values, DType dtype, int64_t count, float* out);
  void (*widen_e8m0)(const std::byte* codes, int64_t count, float* out);
  // Writes [groups][kPanel] scales and, if the scheme has them, offsets.
  void (*widen_blocks)(const BlockScales& from, int64_t groups, float* scales, float* offsets);
  // Leaves in `zeros` a small whole number less `default_zero`, and, unless `offsets` is null,
  // takes the rest of each zero point, scaled, off the offset.
  void (*split_zeros)(float* zeros, const float* scales, float* offsets, float default_zero,
                      int64_t count);
};

struct MoveStages {
  // Packs one panel from kPanel rows of `words` words each (an N x K weight).
  void (*pack_rows)(const std::byte* source, int64_t row_stride, int64_t words,
                    const WordTile& out);
  // Packs `panels` panels from 4 * `words` rows that hold a byte a column (a K x N weight).
  void (*pack_columns)(const std::byte* source, int64_t row_stride, int64_t words, int64_t panels,
                       const WordTile& out);
  // These two read `lines`: one panel of the bytes of whole blocks, as those two pack it, and one
  // more line. From `first` on, they write `count` units of 32 codes, in the two `planes`, or
  // `count` elements of a part as [count][kPanel].
  void (*pack_block_codes)(const BlockInfo& block, const int* planes, const std::byte* lines,
                           int64_t first, int64_t count, const WordTile& out);
  void (*pack_block_part)(const BlockInfo& block, BlockPart part, const std::byte* lines,
                          int64_t first, int64_t count, std::byte* out);

  // out[i] = the sum, in order of j < extent, of weights[j] * parts[j][i], rounded once.
  // Null weights stand for ones. `out` may be parts[0].
  void (*reduce)(const float* const* parts, const float* weights, int32_t extent, int64_t count,
                 void* out, DType dtype);
  // y = c + bias, rounded once. The rows of c and the bias (or null) are padded to whole panels;
  // the rows of y are contiguous, ldy elements apart. y may be c.
  void (*store)(const CTile& c, const float* bias, int64_t rows, int64_t cols, void* y, int64_t ldy,
                DType dtype);
};

struct DataStages : WidenStages, MoveStages {};

}  // namespace woq::kernel

#endif  // WOQ_DATA_CONTRACT_H_
