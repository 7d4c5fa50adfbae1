// Products with the steps that a decoder layer puts around them. Every matrix here is dense, and
// all have x's type. The caller has checked the shapes of all but the weights and biases.
#ifndef WOQ_DECODER_BLOCKS_H_
#define WOQ_DECODER_BLOCKS_H_

#include <woq/linear.h>

#include <array>

#include "weight/view.h"

namespace woq::decoder {

struct Linear {
  WeightView weight;
  ConstMatrix bias;  // optional
};

struct Norm {
  ConstMatrix weight;  // [1, size]; if it is absent, so is the norm
  float epsilon;
};

// Both [positions, head size]. Row i of x is at position i % positions.
struct Angles {
  ConstMatrix cos, sin;
};

void rms_norm(const ConstMatrix& x, const Norm& norm, const Matrix& y, int threads);

// y[i] = linears[i](norm(x)). Each head of the first two then gets its norm, and is rotated.
void project_heads(const ConstMatrix& x, const Norm& norm, const std::array<Linear, 3>& linears,
                   const std::array<Norm, 2>& head_norms, const Angles& angles,
                   const std::array<Matrix, 3>& y, const Options& options);

// y = residual + linear(x)
void add_linear(const ConstMatrix& x, const Linear& linear, const ConstMatrix& residual,
                const Matrix& y, const Options& options);

// y = x + down(silu(gate(norm(x))) * up(norm(x))), for linears {gate, up, down}.
void add_gated_mlp(const ConstMatrix& x, const Norm& norm, const std::array<Linear, 3>& linears,
                   const Matrix& y, const Options& options);

// Gives each row of x the experts whose rows of `router` have the largest products with it, as many
// as `index` has columns, and their shares of a softmax: over those alone if `among_chosen`.
// `index` is int64, and `weights` fp32.
void route(const ConstMatrix& x, const ConstMatrix& router, bool among_chosen, const Matrix& index,
           const Matrix& weights, int threads);

}  // namespace woq::decoder

#endif  // WOQ_DECODER_BLOCKS_H_
