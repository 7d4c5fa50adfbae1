// A row of the generated table of formats, kFormats in tables.h, which woq::Format indexes.
// python/woqgemm/codegen/formats.py is its source.
#ifndef WOQ_BASE_FORMAT_H_
#define WOQ_BASE_FORMAT_H_

#include <cstdint>

#include "base/rounding.h"
#include "data_contract.h"

namespace woq {

// Linear codes of 8 bits are signed, and those of fewer are not.
enum class ValueMap : int32_t { kLinear, kTable, kE4m3 };

// Some bits of each element of a field of a block. Positions count bits from the block's start.
struct BlockSlice {
  int width;  // 0 if there is no such slice
  // Of codes, `positions` has every eighth. The seven after it are at the same place in the next
  // bytes or, if `dense`, in the next bits.
  bool dense;
  uint16_t positions[32];
};

struct BlockField {
  int count;             // of elements; 0 if the block has no such field
  int bias;              // was added to each before it was stored
  BlockSlice slices[2];  // the low bits, then the high ones
};

// Indexes the parameters of a block: two halves, and two bytes for each of its groups.
enum BlockPart : uint8_t { kBlockScales, kBlockOffsets, kSubScales, kSubOffsets, kBlockParts };
inline constexpr BlockPart kEveryBlockPart[] = {kBlockScales, kBlockOffsets, kSubScales,
                                                kSubOffsets};

constexpr int64_t size_of(BlockPart part) { return part < kSubScales ? 2 : 1; }

struct BlockInfo {
  int size;  // values; a power of two
  int bytes;
  BlockField codes;
  BlockField parts[kBlockParts];
};

struct FormatInfo {
  const char* name;
  int layout_version;

  // The code type, which is all that a kernel depends on.
  int code;
  int bits;
  int planes[2];  // the bits of each; the second may have none
  ValueMap map;
  int code_zero;     // what its decoder takes off each value
  float values[16];  // of the codes of a 4-bit format

  kernel::ScaleScheme scheme;
  int default_zero;
  bool takes_scales;  // as a matrix beside the codes
  bool takes_zeros;
  int group_size;  // if the format fixes it
  bool e8m0_scales;
  const BlockInfo* block;  // null unless `codes` holds blocks of codes and their parameters

  // Whether a packed word holds consecutive codes. If not, the planes go in units of 32 codes.
  constexpr bool has_whole_words() const { return bits == 4 || bits == 8; }
  constexpr int64_t depth_unit() const { return has_whole_words() ? kernel::kStep : 32; }

  // Whether a row of `codes` is already a column of packed words.
  constexpr bool packs_by_transposing() const { return has_whole_words() && block == nullptr; }

  constexpr bool has_block_offsets() const {
    return block != nullptr && block->parts[kBlockOffsets].count != 0;
  }

  // The bytes in a row of `codes`, and the largest K that so many hold.
  constexpr int64_t code_bytes(int64_t k) const {
    return block != nullptr ? ceil_div(k, block->size) * block->bytes : ceil_div(k * bits, 8);
  }
  constexpr int64_t features_in(int64_t bytes) const {
    return block != nullptr ? bytes / block->bytes * block->size : bytes * 8 / bits;
  }
};

}  // namespace woq

#endif  // WOQ_BASE_FORMAT_H_
