// The formats, read from their definitions. Nothing here comes from the library's table.
#ifndef WOQ_TEST_SUPPORT_FORMATS_H_
#define WOQ_TEST_SUPPORT_FORMATS_H_

#include <woq/types.h>

#include <cstdint>

#include "support/tensor.h"

namespace woq::test {

struct FormatFacts {
  const char* name;
  int bits;
  int zero;
  bool takes_zeros;
  int group_size;  // if it is fixed
  // Of GGUF's blocks: their values and bytes, and where their halves are, or -1.
  int block_size = 0;
  int block_bytes = 0;
  int scale_at = -1;
  int offset_at = -1;
  int sub_scale_bits = 0;

  int64_t code_bytes(int64_t k) const {
    return block_size != 0 ? (k + block_size - 1) / block_size * block_bytes : (k * bits + 7) / 8;
  }
};

inline constexpr int kFormatCount = 20;
const FormatFacts& facts_of(Format format);
inline const char* label(Format format) { return facts_of(format).name; }

// value(code) of element k of row n.
double code_value(Format format, const Tensor& codes, int64_t n, int64_t k);

// What the blocks say of the group that starts at element k of row n.
struct BlockGroup {
  double scale;
  double offset;
};
BlockGroup block_group(Format format, const Tensor& codes, int64_t n, int64_t k);

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_FORMATS_H_
