// Reads int4 weights in place in the order that ATen's _convert_weight_to_int4pack_for_cpu makes.
//
// N is cut into blocks. A block holds, for each k in turn, the codes of its columns, two a byte:
// either neighbours, or column j and column j + width / 2. A last, short block pairs neighbours.
#ifndef WOQ_RUNTIME_ATEN_INT4_H_
#define WOQ_RUNTIME_ATEN_INT4_H_

#include <cstdint>

#include "weight/view.h"

namespace woq {

enum class AtenOrder : int32_t {
  kNeighbours32 = 1,  // what ATen uses without AVX2
  kHalves32 = 2,      // with AVX2
  kHalves64 = 3,      // with AVX-512
};

// Says that the codes of `weight` have that order. Throws for a weight that cannot have it.
void use_aten_order(WeightView& weight, AtenOrder order);

}  // namespace woq

#endif  // WOQ_RUNTIME_ATEN_INT4_H_
