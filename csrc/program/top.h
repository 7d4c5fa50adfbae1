// The largest values of each row, as a router picks its experts.
#ifndef WOQ_PROGRAM_TOP_H_
#define WOQ_PROGRAM_TOP_H_

#include <woq/types.h>

namespace woq::program {

// `values` has x's type and `columns` is int64; both have a column for each value that is wanted.
// NaN is the largest.
void select_top(const ConstMatrix& x, bool sorted, const Matrix& values, const Matrix& columns,
                int threads);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_TOP_H_
