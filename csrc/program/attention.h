// softmax(scale * q k^T) v, where a group of query heads shares each head of keys and values.
#ifndef WOQ_PROGRAM_ATTENTION_H_
#define WOQ_PROGRAM_ATTENTION_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>

#include "program/load.h"

namespace woq::program {

// [batch, heads, positions, size], with each row contiguous. Strides count bytes.
struct Heads {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t batch = 0, heads = 0, positions = 0, size = 0;
  int64_t batch_stride = 0, head_stride = 0, position_stride = 0;

  // A dimension of one element broadcasts.
  std::byte* at(int64_t sequence, int64_t head, int64_t position) const {
    return data + (batch == 1 ? 0 : sequence * batch_stride) +
           (heads == 1 ? 0 : head * head_stride) +
           (positions == 1 ? 0 : position * position_stride);
  }
};

struct Attention {
  Heads q, k, v, out;
  // Optional, and broadcast to [batch, heads, queries, keys]. A query does not see a key whose
  // byte is zero, and floats are added to the scores. A query that sees no key gives zeros.
  Heads mask;
  ConstMatrix sinks;  // optional, [1, heads]: a score that joins the softmax, with a value of zero
  float scale = 1;
  float softcap = 0;  // if not 0, a score becomes softcap * tanh(score / softcap), before the mask
  bool causal = false;  // the last query sees all the keys, and each before it one fewer
  // Optional, dense [mask.batch, queries, 2]: the first key, and the end, beyond which a query's
  // mask hides all. With a mask of one row, it takes no memory for each pair of positions.
  const int32_t* ranges = nullptr;
};

// Refuses operands that do not fit together. The bits do not depend on the threads.
void attend(const Attention& problem, int threads);
Load load_of(const Attention& problem);

// Copies `added` to the last positions of `all`.
void append(const Heads& added, const Heads& all, int threads);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_ATTENTION_H_
