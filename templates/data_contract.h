// The stages that move and convert data. They depend on the ISA alone, not on the arithmetic or
// the format. None needs alignment, and none touches a byte outside the extents given.
#ifndef WOQ_DATA_CONTRACT_H_
#define WOQ_DATA_CONTRACT_H_

#include <woq/types.h>

#include "contract.h"

namespace woq::kernel {

// Where packers write: the words of a BTile.
struct WordTile {
  std::byte* codes;
  int64_t ldb;
  int64_t panel_stride;
};

struct DataStages {
  // Contiguous values of any type to fp32. `count` is a multiple of kStep.
  void (*widen)(const std::byte* values, DType dtype, int64_t count, float* out);
  void (*widen_e8m0)(const std::byte* codes, int64_t count, float* out);
  // Leaves in `zeros` a small whole number less `default_zero`, and, unless `offsets` is null,
  // takes the rest of each zero point, scaled, off the offset.
  void (*split_zeros)(float* zeros, const float* scales, float* offsets, float default_zero,
                      int64_t count);

  // Packs one panel from kPanel rows of `words` words each (an N x K weight).
  void (*pack_rows)(const std::byte* source, int64_t row_stride, int64_t words,
                    const WordTile& out);
  // Packs `panels` panels from 4 * `words` rows that hold a byte a column (a K x N weight).
  void (*pack_columns)(const std::byte* source, int64_t row_stride, int64_t words, int64_t panels,
                       const WordTile& out);

  // out[i] = the sum, in order of j < extent, of weights[j] * parts[j][i], rounded once.
  // Null weights stand for ones. `out` may be parts[0].
  void (*reduce)(const float* const* parts, const float* weights, int32_t extent, int64_t count,
                 void* out, DType dtype);
  // y = c + bias, rounded once. The rows of c and the bias (or null) are padded to whole panels;
  // the rows of y are contiguous, ldy elements apart. y may be c.
  void (*store)(const CTile& c, const float* bias, int64_t rows, int64_t cols, void* y, int64_t ldy,
                DType dtype);
};

}  // namespace woq::kernel

#endif  // WOQ_DATA_CONTRACT_H_
