// The largest values of each row, as a router picks its experts.
#ifndef WOQ_PROGRAM_TOP_H_
#define WOQ_PROGRAM_TOP_H_

#include <woq/types.h>

#include "program/load.h"

namespace woq::program {

inline Load top_load(int64_t rows, int64_t cols) {
  constexpr int64_t kOperationsPerValue = 64;  // its comparisons are branches that miss
  return {rows, rows * cols * kOperationsPerValue};
}

// `values` has x's type and `columns` is int64; both have a column for each value that is wanted.
// NaN is the largest.
void select_top(const ConstMatrix& x, bool sorted, const Matrix& values, const Matrix& columns,
                int threads);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_TOP_H_
