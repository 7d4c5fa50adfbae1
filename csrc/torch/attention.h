// Attention and its cache, on tensors of shape [batch, heads, positions, size]. An operand may
// become a copy.
#ifndef WOQ_TORCH_ATTENTION_H_
#define WOQ_TORCH_ATTENTION_H_

#include "arguments.h"

namespace woq::ops {

// The result is [batch, positions, heads, size].
Tensor attend(Tensor& queries, Tensor& k, Tensor& v, double scale, OptionalTensor& mask,
              bool causal);

// Copies `tensor` behind the first `length` positions of `room`, and returns a view of all those.
Tensor append(Tensor& room, int64_t length, Tensor& tensor);

}  // namespace woq::ops

#endif  // WOQ_TORCH_ATTENTION_H_
