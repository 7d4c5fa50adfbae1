// The right answers in float64, and how far from them each precision may be.
#ifndef WOQ_TEST_SUPPORT_REFERENCE_H_
#define WOQ_TEST_SUPPORT_REFERENCE_H_

#include <string>
#include <vector>

#include "support/call.h"

namespace woq::test {

// Each is [N, K], row-major.
struct ReferenceWeight {
  explicit ReferenceWeight(const Weight& weight, int64_t strip = 128);

  std::vector<double> values;
  // The size of the terms that make each value: |value|, unless an offset or a fraction of a zero
  // point can cancel. Rounding errors are relative to this.
  std::vector<double> sizes;
  // The size, or 0 where bf16 holds the value however it is computed.
  std::vector<double> inexact_sizes;
  // The most that the unit of a fold can be relative to, or 0 for a weight that is plainly zero.
  std::vector<double> tops;
};

// Whether an engine folds the weight to integers. In AMX's tiles, the strips of a fold are longer.
enum class Folds : uint8_t { kNever, kInVectors, kInTiles };

// y before it is rounded, and the error allowed in each element. Each is [M, N], row-major.
struct Reference {
  explicit Reference(const Call& call, Folds folds = Folds::kInVectors);

  std::vector<double> values;
  std::vector<double> bounds;
};

// Describes the first element of `got` that no value within its bound rounds to, or a write
// outside the elements. An empty string means that all is well.
std::string find_error(const Tensor& got, const std::vector<double>& values,
                       const std::vector<double>& bounds);

inline std::string find_error(const Tensor& y, const Reference& reference) {
  return find_error(y, reference.values, reference.bounds);
}

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_REFERENCE_H_
