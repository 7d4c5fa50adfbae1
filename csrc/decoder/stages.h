// What a decoder layer computes between its products, as a table for each instruction set. Values
// are fp32, bf16 or fp16 in memory, and fp32 in between. A stage never allocates or throws.
#ifndef WOQ_DECODER_STAGES_H_
#define WOQ_DECODER_STAGES_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>

namespace woq::decoder {

inline constexpr int kHeadStep = 16;  // a head's size is a multiple of this
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kFewQueries = 4;
inline constexpr int kChunkKeys = 256;  // their scores for kFewQueries take 4 KiB
inline constexpr int kMostQueries = 64;

// The keys, or the values, of one head. With an index, position j is row index[j].
struct HeadRows {
  const std::byte* data;
  int64_t stride;  // in bytes
  const int64_t* index;
};

struct Head {
  HeadRows keys;
  HeadRows values;
  int key_size;
  int value_size;
  float scale;
  DType dtype;
};

// The keys that a query sees: those from begin to end, less the zeros of `holes` if it is set.
struct Visible {
  int32_t begin;
  int32_t end;
  const uint8_t* holes;
};

struct Query {
  const std::byte* values;
  std::byte* out;
  Visible visible;
};

// A query's softmax over some of its keys. value_size weighted sums follow it.
struct Partial {
  float largest;  // score, in powers of two
  float total;
};

// Rows to fetch from memory while others are worked on: `count` of them, from `begin`.
struct Ahead {
  HeadRows rows;
  int begin;
  int count;
  int bytes;  // of a row
};

struct Stages {
  int many_queries;  // what attend_many takes at most

  // Up to kFewQueries that see the same keys, on at most kChunkKeys of those, begin to end. Each
  // writes a Partial and its sums, `stride` floats after the last one's. Each of the two products
  // fetches one of `ahead`.
  void (*attend_few)(const Head& head, const Query* queries, int count, int begin, int end,
                     const Ahead (&ahead)[2], float* partials, int64_t stride);
  // Joins the `count` consecutive partials of a query.
  void (*join)(const float* partials, int count, int value_size, std::byte* out, DType dtype);
  void (*attend_many)(const Head& head, const Query* queries, int count);

  // out = x / sqrt(mean(x * x) + epsilon) * weight. out may be x.
  void (*rms_norm)(const std::byte* x, const std::byte* weight, float epsilon, int64_t size,
                   std::byte* out, DType dtype);
  // Turns the pairs (x[i], x[i + size / 2]) of each of `heads` consecutive heads, in place.
  void (*rotate)(std::byte* x, int64_t heads, int64_t size, const std::byte* cos,
                 const std::byte* sin, DType dtype);
  float (*dot)(const std::byte* a, const std::byte* b, int64_t size, DType dtype);
  // out = silu(gate) * up
  void (*gate)(const float* gate, const float* up, int64_t size, std::byte* out, DType dtype);
  void (*add)(const float* values, const std::byte* residual, int64_t size, std::byte* out,
              DType dtype);
};

// Those of the widest instruction set that this machine may use.
const Stages& host_stages();

}  // namespace woq::decoder

#endif  // WOQ_DECODER_STAGES_H_
