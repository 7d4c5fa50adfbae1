// The outer loops. For each chunk of rows, the team converts x and then shares out the tiles of y.
#ifndef WOQ_RUNTIME_OUTER_LOOPS_H_
#define WOQ_RUNTIME_OUTER_LOOPS_H_

#include <cstddef>

#include "plan/machine.h"
#include "runtime/setup.h"

namespace woq {

inline constexpr int kMostSetups = 4;

// Runs setups that have the same rows of x and the same count of threads in one parallel region.
// It throws only for lack of memory, and before it has written anything.
void run_outer_loops(const Setup* const* setups, int count, const Machine& machine);

// The bytes that the calling thread keeps between calls.
size_t scratch_bytes_held();

}  // namespace woq

#endif  // WOQ_RUNTIME_OUTER_LOOPS_H_
