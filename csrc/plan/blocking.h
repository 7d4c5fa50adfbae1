// Sizes the tiles of the outer loops to the caches.
#ifndef WOQ_PLAN_BLOCKING_H_
#define WOQ_PLAN_BLOCKING_H_

#include "plan/machine.h"
#include "plan/plan.h"
#include "tables.h"

namespace woq {

// Whether the engine has few-row kernels for an unpacked weight. The others pack it tile by tile.
inline bool reads_in_place(const Engine& engine, Format format) {
  return engine.arithmetic == Arithmetic::kInt16 && info_of(format).packs_by_transposing();
}

// Packing a tile first costs as much as two or three more rows, so those kernels serve this many.
inline constexpr int kRowsInPlace = 16;

// The plan that is best for one thread.
Plan block_for_caches(const Problem& problem, const Numerics& numerics, const Machine& machine);

// Whether few rows can take the streaming kernel. Each weight must also have scales of a type that
// it reads: see TileProduct::can_stream.
bool may_stream(const Problem& problem, const Numerics& numerics);

}  // namespace woq

#endif  // WOQ_PLAN_BLOCKING_H_
