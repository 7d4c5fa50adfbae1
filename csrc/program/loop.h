// Runs the pointwise operations and reductions between two products.
#ifndef WOQ_PROGRAM_LOOP_H_
#define WOQ_PROGRAM_LOOP_H_

#include "program/load.h"
#include "program/program.h"

namespace woq::program {

void run_loop(const LoopStep& loop, const int64_t* arguments, const Stages& stages, int threads);
Load load_of(const LoopStep& loop);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_LOOP_H_
