// softmax(scale * q k^T) v, where a group of query heads shares each head of keys and values.
#ifndef WOQ_DECODER_ATTENTION_H_
#define WOQ_DECODER_ATTENTION_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace woq::decoder {

// [batch, heads, positions, size], with each row contiguous. Strides count bytes.
struct Heads {
  const std::byte* data;
  int64_t batch, heads, positions, size;
  int64_t batch_stride, head_stride, position_stride;

  const std::byte* at(int64_t sequence, int64_t head, int64_t position) const {
    return data + sequence * batch_stride + head * head_stride + position * position_stride;
  }
};

// Positions of one row of the batch that attend to each other.
struct Sequence {
  int64_t batch;
  int64_t first_query, queries;
  int64_t first_key, keys;
};

struct Attention {
  Heads q, k, v;
  DType dtype;
  float scale;
  std::vector<Sequence> sequences;  // they cover each query once
  // Optional, [batch, 1, queries, keys] of bytes. A query does not see a key whose byte is zero.
  Heads mask = {};
  bool causal = false;  // a sequence's last query sees all its keys, and each before it one fewer
  const int64_t* key_rows = nullptr;  // optional: the position in k and v of each key
};

// `out` is dense [batch, queries, heads, v.size]. The caller has checked the shapes.
void attend(const Attention& problem, std::byte* out, int threads);

}  // namespace woq::decoder

#endif  // WOQ_DECODER_ATTENTION_H_
