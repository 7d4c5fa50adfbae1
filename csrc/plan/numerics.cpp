#include "plan/numerics.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "base/rounding.h"
#include "plan/blocking.h"
#include "tables.h"

namespace woq {
namespace {

constexpr int kMxfp4Block = 32;

// Adding a segment to the total costs about as much as four more values of k, under 0.5% of this.
constexpr int64_t kShortestSegment = 1024;
// In tiles it costs as much as 120, which is 6% of this.
constexpr int64_t kShortestTileSegment = 2048;

// The significand bits of the finer of x's type and y's, which is what `auto` must keep.
int bits_to_keep(const Problem& problem) {
  const auto bits = [](DType dtype) {
    return dtype == DType::kBFloat16 ? 8 : dtype == DType::kFloat16 ? 11 : 24;
  };
  return std::max(bits(problem.x_dtype), bits(problem.y_dtype));
}

// A block of an MXFP4 x is small integers times a power of two, unless g_idx mixes the blocks.
bool x_is_small_integers(const Problem& problem) {
  return problem.x_is_mxfp4 && !problem.reordered;
}

// Whether each weight may be rounded, once, to bf16. Rounding x to 8-bit integers may cost more, so
// the precision that permits that permits this.
bool may_round_weights(const Problem& problem) {
  if (problem.precision == Precision::kBf16) return true;
  if (problem.precision == Precision::kInt8 && !problem.x_is_mxfp4) return true;
  const bool as_auto =
      problem.precision == Precision::kAuto || problem.precision == Precision::kInt8;
  return as_auto && bits_to_keep(problem) == 8;
}

// The same before the offsets are added, which could cancel all of a value but its error.
bool may_round_values(const Problem& problem) {
  return may_round_weights(problem) &&
         (!problem.has_offsets || problem.precision == Precision::kInt8);
}

bool is_on_a_grid(Format format) {
  const auto& values = info_of(format).values;
  return std::all_of(std::begin(values), std::end(values),
                     [](float value) { return 2 * value == std::round(2 * value); });
}

// Whether bf16 holds every operand. The kernels see to the range of exponents: they take values of
// x that are out of it as outliers, and do not fold scales that are.
bool bf16_operands_are_exact(const Problem& problem, bool folded) {
  const FormatInfo& format = info_of(problem.format);
  const bool on_a_grid = is_on_a_grid(problem.format);
  if (folded) return on_a_grid && format.e8m0_scales;  // such a format is not folded with offsets
  return on_a_grid && !(format.bits == 8 && problem.has_zeros);  // code - zero may need 9 bits
}

// Rounding x to bf16 moves it less than rounding it to bytes may. Only in tiles can it also be the
// faster, where a weight's groups are short.
bool takes_x_as_bf16(const Problem& problem, const Engine& engine) {
  if (problem.x_dtype == DType::kBFloat16 || problem.precision == Precision::kBf16) return true;
  return problem.precision == Precision::kInt8 && !problem.x_is_mxfp4 && engine.uses_tiles();
}

bool permits(const Problem& problem, const Engine& engine) {
  const Precision precision = problem.precision;
  switch (engine.arithmetic) {
    case Arithmetic::kInt16:
      if (!is_on_a_grid(problem.format) && !may_round_values(problem)) return false;
      if (problem.x_is_mxfp4) return x_is_small_integers(problem) && is_on_a_grid(problem.format);
      return precision == Precision::kAuto ? bits_to_keep(problem) < 16
                                           : precision != Precision::kExact;
    case Arithmetic::kInt8:
      return problem.x_is_mxfp4 ? x_is_small_integers(problem) : precision == Precision::kInt8;
    case Arithmetic::kFoldedInt16:
    case Arithmetic::kWinogradInt16:
      return !problem.x_is_mxfp4 && may_round_weights(problem);
    case Arithmetic::kFoldedInt8:
      return !problem.x_is_mxfp4 && precision == Precision::kInt8;
    case Arithmetic::kBf16:
    case Arithmetic::kFoldedBf16:
      return takes_x_as_bf16(problem, engine) &&
             ((engine.folds() ? may_round_weights(problem) : may_round_values(problem)) ||
              bf16_operands_are_exact(problem, engine.folds()));
    default:
      return engine.arithmetic == Arithmetic::kFp32;
  }
}

int strip_for(const Problem& problem, const Engine& engine) {
  if (engine.folds_to_integers()) return engine.max_strip;
  const int strip = std::min(kernel::span_of(problem.group_size), engine.max_strip);
  const bool integers =
      engine.arithmetic == Arithmetic::kInt16 || engine.arithmetic == Arithmetic::kInt8;
  return integers && x_is_small_integers(problem) ? std::min(strip, kMxfp4Block) : strip;
}

bool is_asymmetric(const Problem& problem) { return problem.has_zeros || problem.has_offsets; }

// Whether a fold takes work out of the multiply.
bool gains_from_a_fold(const Problem& problem) {
  return is_asymmetric(problem) || kernel::span_of(problem.group_size) < kernel::kMaxStrip;
}

// The cycles to dequantize 16 lines of a B tile. test/emulation/budget.py counts them.
double cycles_to_dequantize(const Problem& problem, Arithmetic arithmetic) {
  const FormatInfo& format = info_of(problem.format);
  if (arithmetic == Arithmetic::kInt8) return 20;
  if (arithmetic == Arithmetic::kFoldedInt8)
    return 108 + 1600.0 / kernel::span_of(problem.group_size);
  if (arithmetic == Arithmetic::kFoldedBf16) {
    return format.e8m0_scales ? 40 : problem.has_zeros ? 96 : 80;
  }
  if (format.bits == 8) return problem.has_zeros ? 72 : 40;
  return problem.has_zeros ? 34 : 22;
}

// The cycles that m rows take with 128 x 32 weights. Only the ranking of the engines rests on it.
double cycles_for(const Problem& problem, const Engine& engine, double m) {
  constexpr double kDepth = kernel::kMaxStrip;
  if (!engine.uses_tiles()) {
    // Decoding in vector registers costs about as much as one more row. From its crossover on, a
    // fold beats the same arithmetic unfolded wherever it takes work out of the multiply.
    const double folding = !engine.folds() ? 1 : gains_from_a_fold(problem) ? 0.9 : 1.1;
    // Without VNNI, bytes have short strips, and taking a zero point from each sum costs them their
    // lead over folded words once there are enough rows to pay for the fold.
    const bool short_strips = engine.max_strip < kDepth && problem.has_zeros && m >= 40;
    return (short_strips ? 1.5 : folding) * kDepth * 32 * (m + 1) / engine.products_per_cycle;
  }

  constexpr double kMultiplyCycles = 16;
  constexpr double kStoreCycles = 16;   // of a tile, while the multiplier waits
  constexpr double kScaleCycles = 2.5;  // of a row of a tile
  const int strip = strip_for(problem, engine);
  const int line = kernel::kLineBytes / engine.value_bytes;
  const double accumulators = 2 * std::ceil(m / kernel::kTileRows);
  const bool one_run = engine.arithmetic == Arithmetic::kFoldedBf16 ||
                       (engine.arithmetic == Arithmetic::kBf16 && problem.group_size == 0);
  const double runs = one_run ? 0 : kDepth / strip;
  const double tile_unit =
      accumulators * (kDepth / std::min(strip, line) * kMultiplyCycles + runs * kStoreCycles);
  const double dequantizing = 2 * kDepth / line * cycles_to_dequantize(problem, engine.arithmetic);
  // A fold to bytes is finished before its strip is multiplied.
  const double before = engine.folds_to_integers() ? dequantizing : 0;
  const double vector_unit = dequantizing - before + 2 * m * runs * kScaleCycles;
  // They share the core's window of instructions, so they do not overlap fully.
  return before + std::max(tile_unit, vector_unit) + std::min(tile_unit, vector_unit) / 4;
}

}  // namespace

bool can_serve(const Engine& engine, const Problem& problem, const Machine& machine) {
  return machine.has(engine.isa) && (engine.takes_zeros || !problem.has_zeros) &&
         engine.takes(problem.format) && permits(problem, engine);
}

bool applies_offsets(const Problem& problem, const Engine& engine) {
  return problem.has_offsets && !engine.folds();
}

int64_t least_rows(const Engine& engine, const Problem& problem, const Machine& machine) {
  // A fold to integers has no kernel for few rows, so it cannot be the one engine for every M.
  if (engine.folds_to_integers() && problem.batch_invariant) return kNoRowsPay;
  if (!engine.folds() || engine.uses_tiles()) return engine.min_rows;
  const FoldRows& fold = machine.target.fold_rows(engine.value_bytes);
  int rows = is_asymmetric(problem) ? fold.asymmetric : fold.short_groups;
  if (kernel::span_of(problem.group_size) == 16) rows = std::min(rows, fold.groups_of_16);
  if (engine.arithmetic == Arithmetic::kWinogradInt16) {
    if (machine.target.winograd_rows == 0) return kNoRowsPay;
    if (!gains_from_a_fold(problem)) rows = machine.target.winograd_rows;
  }
  for (const Engine& other : kEngines) {
    if (other.isa == engine.isa && other.arithmetic == engine.unfolded() &&
        may_stream(problem, numerics_for(problem, other))) {
      rows = std::max(rows, machine.target.streamed_rows + 1);
    }
  }
  return problem.storage == Storage::kPacked ? rows : std::max(rows, kRowsInPlace + 1);
}

const Engine& choose_engine(const Problem& problem, const Machine& machine) {
  // One engine for every M is chosen for a middling one.
  const int64_t m = problem.batch_invariant ? 64 : std::max<int64_t>(problem.mean_rows(), 1);
  const Engine* best = &kEngines[0];  // portable fp32 serves everything
  double least = cycles_for(problem, *best, static_cast<double>(m));
  for (const Engine& engine : kEngines) {
    if (m < least_rows(engine, problem, machine) || !can_serve(engine, problem, machine)) continue;
    if (engine.isa == Isa::kAvx512Bf16 && !machine.target.fast_bf16_dot) continue;
    if (const double cycles = cycles_for(problem, engine, static_cast<double>(m)); cycles < least) {
      best = &engine;
      least = cycles;
    }
  }
  return *best;
}

Numerics numerics_for(const Problem& problem, const Engine& engine) {
  Numerics numerics;
  numerics.engine = &engine;
  numerics.strip = strip_for(problem, engine);
  if (x_is_small_integers(problem)) {
    numerics.power_of_two = true;
  } else if (engine.unfolded() == Arithmetic::kInt8) {
    // A long strip is as accurate as one of 32 values, if those that stand out are taken from it.
    if (numerics.strip > 32) numerics.guard_ratio = 4;
  } else if (engine.unfolded() == Arithmetic::kInt16) {
    // The largest value gets 15 bits, so a value that is 2^(15 - b) times smaller keeps b.
    const int bits = problem.precision == Precision::kAuto ? bits_to_keep(problem) : 8;
    numerics.guard_ratio = std::ldexp(1.0F, 15 - bits);
    numerics.power_of_two = problem.x_dtype != DType::kFloat32;
  }
  const bool rounds_x = engine.unfolded() == Arithmetic::kInt16 && !x_is_small_integers(problem);
  numerics.checks_sums =
      problem.precision != Precision::kInt8 && (rounds_x || applies_offsets(problem, engine));
  // A fold to integers has rows enough to share out, so it needs fewer segments for that.
  const int64_t shortest = (engine.uses_tiles() ? kShortestTileSegment : kShortestSegment) *
                           (engine.folds_to_integers() ? 2 : 1);
  const int64_t wanted = std::clamp<int64_t>(ceil_div(problem.depth, shortest), 1, kMaxSegments);
  numerics.segment = round_up(std::max<int64_t>(ceil_div(problem.depth, wanted), 1),
                              std::max(numerics.strip, kernel::kMaxStrip));
  numerics.segments = static_cast<int32_t>(ceil_div(problem.depth, numerics.segment));
  return numerics;
}

}  // namespace woq
