// Mixture of experts as two grouped GEMMs: gate and up of all routed experts, then their down.
#ifndef WOQ_PROGRAM_EXPERTS_H_
#define WOQ_PROGRAM_EXPERTS_H_

#include <woq/linear.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "program/stages.h"
#include "weight/view.h"

namespace woq {

enum Projection : int { kGate = 0, kUp = 1, kDown = 2 };
inline constexpr int kProjections = 3;

struct Experts {
  ConstMatrix packed;   // one row of bytes, which holds all the weights
  ConstMatrix extents;  // for each expert, the start and size in `packed` of each projection
  std::array<ConstMatrix, kProjections> biases;  // each optional, [count, N]
  program::Gate gate;

  int64_t count() const { return extents.rows; }
};

WeightView weight_of(const Experts& experts, int64_t expert, Projection projection);

// "silu", "gelu_tanh", or gpt-oss's "clamped_swiglu", which alone reads alpha and limit.
program::Gate gate_named(std::string_view name, float alpha, float limit);

// Both [tokens, top k]. An index of Experts::count is a slot with no expert.
struct Routing {
  ConstMatrix index;
  ConstMatrix weights;
};

// y[t] = the sum over j, in order and in fp32, of weights[t, j] * expert index[t, j] of x[t].
// The gated values are rounded to x's type, which also decides what Precision::kAuto allows.
// The rows of y are contiguous. Options::bias is not used.
void run_experts(const ConstMatrix& x, const Routing& routing, const Experts& experts,
                 const Matrix& y, const Options& options);

}  // namespace woq

#endif  // WOQ_PROGRAM_EXPERTS_H_
