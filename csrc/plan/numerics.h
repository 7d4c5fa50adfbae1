// Picks the fastest engine that the precision permits, and how x is converted for it.
#ifndef WOQ_PLAN_NUMERICS_H_
#define WOQ_PLAN_NUMERICS_H_

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// Whether the machine has the engine, and the engine keeps the problem's error bound.
bool can_serve(const Engine& engine, const Problem& problem, const Machine& machine);

const Engine& choose_engine(const Problem& problem, const Machine& machine);

Numerics numerics_for(const Problem& problem, const Engine& engine);

// Whether the engine adds offsets to each strip's sums, where they may cancel.
bool applies_offsets(const Problem& problem, const Engine& engine);

inline constexpr int64_t kNoRowsPay = INT64_MAX;

// The fewest rows of x for which the engine is worth choosing, or kNoRowsPay.
int64_t least_rows(const Engine& engine, const Problem& problem, const Machine& machine);

}  // namespace woq

#endif  // WOQ_PLAN_NUMERICS_H_
