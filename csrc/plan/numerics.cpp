#include "plan/numerics.h"

#include <algorithm>

#include "plan/rounding.h"
#include "tables.h"

namespace woq {
namespace {

constexpr int kMxfp4Block = 32;

// Adding a segment to the total costs about as much as four more values of k, under 0.5% of this.
constexpr int64_t kShortestSegment = 1024;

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

bool permits(const Problem& problem, const Engine& engine) {
  const Precision precision = problem.precision;
  switch (engine.arithmetic) {
    case Arithmetic::kInt16:
      if (problem.x_is_mxfp4) return x_is_small_integers(problem);
      return precision == Precision::kAuto ? bits_to_keep(problem) < 16
                                           : precision != Precision::kExact;
    case Arithmetic::kInt8:
      return problem.x_is_mxfp4 ? x_is_small_integers(problem) : precision == Precision::kInt8;
    default:
      return engine.arithmetic == Arithmetic::kFp32;
  }
}

}  // namespace

const char* name_of(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }

const char* name_of(Arithmetic arithmetic) {
  constexpr const char* kNames[] = {"fp32", "int16", "int8", "bf16"};
  return kNames[static_cast<int>(arithmetic)];
}

bool can_serve(const Engine& engine, const Problem& problem, const Machine& machine) {
  return machine.has(engine.isa) &&
         (engine.formats >> static_cast<int>(problem.format) & 1U) != 0 && permits(problem, engine);
}

const Engine& choose_engine(const Problem& problem, const Machine& machine) {
  const Engine* best = &kEngines[0];  // portable fp32 serves everything
  for (const Engine& engine : kEngines) {
    if (engine.products_per_cycle > best->products_per_cycle &&
        (problem.batch_invariant || problem.m >= engine.min_rows) &&
        can_serve(engine, problem, machine)) {
      best = &engine;
    }
  }
  return *best;
}

Numerics numerics_for(const Problem& problem, const Engine& engine) {
  Numerics numerics;
  numerics.engine = &engine;
  numerics.block = std::min(kernel::span_of(problem.group_size), engine.max_block);
  if (x_is_small_integers(problem)) {
    numerics.block = std::min(numerics.block, kMxfp4Block);
    numerics.power_of_two = true;
  } else if (engine.arithmetic == Arithmetic::kInt16) {
    // The largest value gets 15 bits, so a value that is 2^(15 - b) times smaller keeps b.
    const int bits = problem.precision == Precision::kAuto ? bits_to_keep(problem) : 8;
    numerics.guard_ratio = static_cast<float>(1 << (15 - bits));
    numerics.power_of_two = problem.x_dtype != DType::kFloat32;
  }
  const int64_t wanted =
      std::clamp<int64_t>(ceil_div(problem.depth, kShortestSegment), 1, kMaxSegments);
  numerics.segment =
      round_up(std::max<int64_t>(ceil_div(problem.depth, wanted), 1), kernel::kMaxBlock);
  numerics.segments = static_cast<int32_t>(ceil_div(problem.depth, numerics.segment));
  return numerics;
}

}  // namespace woq
