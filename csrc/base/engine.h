// An engine is an instruction set and an arithmetic. kEngines in tables.h lists them all.
#ifndef WOQ_BASE_ENGINE_H_
#define WOQ_BASE_ENGINE_H_

#include <woq/types.h>

#include <cstdint>

namespace woq {

enum class Isa : int32_t {
  kPortable,
  kAvx2,
  kAvxVnni,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bf16,
  kAmx,
};

constexpr uint32_t bit_of(Isa isa) { return 1U << static_cast<int>(isa); }

// The set of `last` and the instruction sets before it.
constexpr uint32_t isas_up_to(Isa last) { return 2 * bit_of(last) - 1; }

enum class Arithmetic : int32_t {
  kFp32,
  kInt16,
  kInt8,
  kBf16,
  kFoldedBf16,
  kFoldedInt16,
  kFoldedInt8,
  kWinogradInt16
};

// See Engine in python/woqgemm/codegen/engines.py, from which the rows are generated.
struct Engine {
  Isa isa;
  Arithmetic arithmetic;
  uint64_t formats;  // a bit for each Format that it takes
  int products_per_cycle;
  int min_rows;
  int max_strip;
  int value_bytes;
  int mr;
  int nr;
  int register_nr;
  bool takes_zeros;

  constexpr bool takes(Format format) const {
    return (formats >> static_cast<int>(format) & 1U) != 0;
  }

  // What x is converted to.
  constexpr Arithmetic unfolded() const {
    switch (arithmetic) {
      case Arithmetic::kFoldedBf16:
        return Arithmetic::kBf16;
      case Arithmetic::kFoldedInt16:
      case Arithmetic::kWinogradInt16:
        return Arithmetic::kInt16;
      case Arithmetic::kFoldedInt8:
        return Arithmetic::kInt8;
      default:
        return arithmetic;
    }
  }

  // Whether the parameters of W go into its operands, instead of onto each block's sums.
  constexpr bool folds() const { return arithmetic != unfolded(); }

  constexpr bool folds_to_integers() const { return folds() && unfolded() != Arithmetic::kBf16; }

  // Whether its one stage always goes through the buffer, in loops of its own.
  constexpr bool has_own_loops() const { return register_nr == 0; }

  // See kernel::Product for what that changes.
  constexpr bool uses_tiles() const { return isa == Isa::kAmx; }
};

}  // namespace woq

#endif  // WOQ_BASE_ENGINE_H_
