// Where the bits of a GGUF block lie. The tables are generated from codegen/blocks.py.
#ifndef WOQ_BLOCK_CONTRACT_H_
#define WOQ_BLOCK_CONTRACT_H_

#include <cstdint>

namespace woq {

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

}  // namespace woq

#endif  // WOQ_BLOCK_CONTRACT_H_
