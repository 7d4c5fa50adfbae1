// Integer division that rounds up, for non-negative sizes.
#ifndef WOQ_BASE_ROUNDING_H_
#define WOQ_BASE_ROUNDING_H_

#include <cstdint>

namespace woq {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace woq

#endif  // WOQ_BASE_ROUNDING_H_
