// The packed layout. It is little-endian and the same on every CPU.
//
//   Tag              64 bytes
//   order            only with g_idx: `depth` int32, the k that each slot holds, or -1
//   panel 0, 1, ...  kPanel columns each, the last one padded with zeros:
//     codes          lines of kPanel words, one of each column
//     scales, zeros, offsets   those present, as [1 or groups][kPanel], each in its own type
//     the parts of blocks      those present: scales and offsets as [blocks][kPanel] halves, then
//                              sub-scales and sub-offsets as [groups][kPanel] bytes, without bias
//
// The order and each panel are padded to 64 bytes. Without g_idx, slot k holds k.
//
// A word of 4-bit or 8-bit codes is consecutive slots, from the low bits up. Other codes go in
// units of 32 slots and `bits` lines: the first plane's lines, then the second's. A unit has 8
// quads, of which quad q is the slots 8 (q / 2) + q % 2 + 2 b. In a plane of width w, it is in line
// q w / 8, from bit q w % 8 of each byte b of the word. So a 4-bit plane is as 4-bit codes are.
//
// Version 1 has neither blocks nor units. A format is always written in the version that
// introduced it, so an older release opens all that it can multiply.
#ifndef WOQ_WEIGHT_LAYOUT_H_
#define WOQ_WEIGHT_LAYOUT_H_

#include <woq/weight.h>

#include <array>
#include <cstdint>

#include "tables.h"

namespace woq {

// Indexes the parameters of a weight, here and in the tag.
enum Parameter : uint8_t { kScales, kZeros, kOffsets, kParameters };

inline constexpr ConstMatrix QuantizedWeight::* kParameterOf[kParameters] = {
    &QuantizedWeight::scales, &QuantizedWeight::zeros, &QuantizedWeight::offsets};

struct Tag {
  static constexpr uint32_t kMagic = 0x50514F57;  // "WOQP"
  static constexpr uint32_t kLastVersion = 2;
  static constexpr int8_t kAbsent = -1;

  uint32_t magic;
  uint32_t version;
  int64_t n;
  int64_t k;
  int64_t group_size;
  Format format;
  int8_t dtypes[kParameters];      // a DType, or kAbsent; nothing here describes blocks
  uint8_t per_group[kParameters];  // else one value a row
  uint8_t reordered;               // by g_idx
  uint8_t reserved[13];
  uint64_t checksum;  // of the bytes before it
};
static_assert(sizeof(Tag) == 64);

// All that a tag implies. It describes a weight that is read in place too.
struct Layout {
  Tag tag;
  int64_t groups;
  int64_t depth;  // slots in a column: K or, with g_idx, whole groups, padded to whole units
  int64_t first_panel;
  int64_t panel_bytes;
  std::array<int64_t, kParameters> parameter_at;  // bytes into a panel
  std::array<int64_t, kBlockParts> part_at;
  int64_t bytes;

  const FormatInfo& format() const { return info_of(tag.format); }
  bool has(int parameter) const { return tag.dtypes[parameter] != Tag::kAbsent; }
  DType dtype(int parameter) const { return static_cast<DType>(tag.dtypes[parameter]); }
  int64_t columns(int parameter) const { return tag.per_group[parameter] != 0 ? groups : 1; }

  // The elements of a part of the blocks that a column has.
  int64_t elements(BlockPart part) const {
    const BlockInfo* block = format().block;
    if (block == nullptr || block->parts[part].count == 0) return 0;
    return part < kSubScales ? ceil_div(tag.k, block->size) : groups;
  }

  // The group size that the kernels see: 0 if a row's groups are all alike. Those of 8-bit floats
  // never are, since a fold takes a group's top from its own codes.
  int64_t varying_group_size() const {
    const bool varies =
        format().block != nullptr || (tag.format == Format::kFp8 && tag.group_size < tag.k) ||
        (tag.per_group[kScales] | tag.per_group[kZeros] | tag.per_group[kOffsets]) != 0;
    return varies ? tag.group_size : 0;
  }

  // Zero points that are not bytes may have a part that goes into the offsets.
  bool needs_offsets() const {
    return has(kOffsets) || format().has_strip_offsets() ||
           (has(kZeros) && dtype(kZeros) != DType::kInt8 && dtype(kZeros) != DType::kUInt8);
  }
};

inline int64_t count_groups(int64_t k, int64_t group_size) {
  return group_size == 0 ? 1 : (k + group_size - 1) / group_size;
}

// Of a weight that validate() returned.
Layout layout_of(const QuantizedWeight& weight);

// Refuses bytes that are not a whole packed weight.
Layout read_layout(const void* data, size_t size);

// The shapes and types of the weight that a layout holds, with null data.
QuantizedWeight describe_layout(const Layout& layout);

}  // namespace woq

#endif  // WOQ_WEIGHT_LAYOUT_H_
