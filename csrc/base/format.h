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

  constexpr bool has_strip_offsets() const {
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
