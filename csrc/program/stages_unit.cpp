// The stages for one instruction set. All but the table has internal linkage, and nothing here
// calls the standard library: the linker could hand such a copy to baseline code.
#if WOQ_LANES > 4
#include <immintrin.h>
#endif
#include <type_traits>
#include <utility>

#include "contract.h"
#include "program/stages.h"

#define WOQ_INLINE inline __attribute__((always_inline))
#define WOQ_UNROLL _Pragma("GCC unroll 32")
#define WOQ_NO_UNROLL _Pragma("GCC unroll 1")
#pragma GCC diagnostic ignored "-Wunused-function"  // the vocabulary has more than these need
#pragma GCC diagnostic ignored "-Wunused-const-variable"

namespace woq::program {
namespace {

using kernel::kLineBytes;
using kernel::kPanel;
constexpr int kLanes = WOQ_LANES;

// clang-format off
#include "isa/vector.h"
#if WOQ_LANES == 16
#include "isa/avx512.h"
#elif WOQ_LANES == 8
#include "isa/avx2.h"
#else
#include "isa/portable.h"
#endif
#ifdef WOQ_BF16_DOT
#include "isa/avx512_bf16.h"
#endif

#include "program/values.h"
#include "program/functions.h"
#include "program/matrices.h"
#include "program/elements.h"
#include "program/attend_few.h"
#include "program/attend_many.h"
// clang-format on

}  // namespace

extern const Stages WOQ_STAGES;
const Stages WOQ_STAGES = {kManyQueries, attend_few, join, attend_many, compute, gate};

}  // namespace woq::program
