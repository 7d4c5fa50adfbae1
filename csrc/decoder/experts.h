// Mixture of experts as two grouped GEMMs: gate and up of all routed experts, then their down.
#ifndef WOQ_DECODER_EXPERTS_H_
#define WOQ_DECODER_EXPERTS_H_

#include <woq/linear.h>

#include <array>
#include <cstdint>
#include <functional>

#include "weight/view.h"

namespace woq {

enum Projection : int { kGate = 0, kUp = 1, kDown = 2 };
inline constexpr int kProjections = 3;

enum class Gating {
  kSilu,           // g * sigmoid(g) * u
  kClampedSwiglu,  // gpt-oss: g * sigmoid(alpha * g) * (u + 1), with g <= limit and |u| <= limit
};

struct Experts {
  int64_t count = 0;
  // Asked only for routed experts, so that a call's cost does not grow with `count`.
  std::function<WeightView(int64_t expert, Projection projection)> weight;
  std::array<ConstMatrix, kProjections> biases;  // each optional, [count, N]
  Gating gating = Gating::kSilu;
  float alpha = 1;
  float limit = 0;
};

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

#endif  // WOQ_DECODER_EXPERTS_H_
