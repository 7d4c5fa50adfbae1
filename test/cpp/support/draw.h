// Random problems, weighted towards the edges of tiles, blocks and groups.
#ifndef WOQ_TEST_SUPPORT_DRAW_H_
#define WOQ_TEST_SUPPORT_DRAW_H_

#include <cstdint>

#include "plan/plan.h"
#include "support/call.h"
#include "support/random.h"

namespace woq::test {

// A writable placement gives each element its own bytes.
Placement draw_placement(Random& random, bool writable);

WeightSpec draw_weight(Random& random, Format format, int64_t k);

// M * N * K is at most `size_limit`.
Spec draw_spec(Random& random, int64_t size_limit);

// Changes some of the choices that may decide only the speed.
Plan vary_plan(Random& random, Plan plan);

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_DRAW_H_
