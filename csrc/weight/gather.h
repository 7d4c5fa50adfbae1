// Copies a tile of a weight that is in place into the packed arrangement. Packing does this once
// for the whole weight; a call on an unpacked weight does it a tile at a time, into scratch memory.
#ifndef WOQ_WEIGHT_GATHER_H_
#define WOQ_WEIGHT_GATHER_H_

#include "data_contract.h"
#include "weight/codes.h"
#include "weight/view.h"

namespace woq {

// The codes of `count` octets of one row's slots. Padding is zero.
void gather_octets(const WeightView& weight, int64_t n, int64_t first_slot, int64_t count,
                   Octet* out);

// Writes whole panels, with zeros past N and K. first_slot and depth are multiples of the format's
// depth_unit().
void gather_codes(const WeightView& weight, const kernel::DataStages& stages, int64_t first_column,
                  int64_t panels, int64_t first_slot, int64_t depth, const kernel::WordTile& out);

// Writes [groups][kPanel] values of one parameter, in their own type, with zeros past N.
void gather_parameter(const WeightView& weight, int parameter, int64_t first_column,
                      int64_t first_group, int64_t groups, std::byte* out);

// The same for each part of the blocks: its elements for these groups, or for their blocks.
void gather_parts(const WeightView& weight, const kernel::DataStages& stages, int64_t first_column,
                  int64_t first_group, int64_t groups, std::array<std::byte*, kBlockParts> out);

}  // namespace woq

#endif  // WOQ_WEIGHT_GATHER_H_
