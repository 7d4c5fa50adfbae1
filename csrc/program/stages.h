// What a model computes between its products, as a table for each instruction set. Values are fp32,
// bf16 or fp16 in memory, and fp32 in between. A stage never allocates or throws.
#ifndef WOQ_PROGRAM_STAGES_H_
#define WOQ_PROGRAM_STAGES_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>

namespace woq {
struct Machine;
}

namespace woq::program {

inline constexpr int kHeadStep = 16;  // a head's size is a multiple of this
inline constexpr int kMaxHeadSize = 512;
inline constexpr int kFewQueries = 4;
inline constexpr int kChunkKeys = 256;  // their scores for kFewQueries take 4 KiB
inline constexpr int kMostQueries = 64;

// The keys, or the values, of one head.
struct HeadRows {
  const std::byte* data;
  int64_t stride;  // in bytes
};

struct Head {
  HeadRows keys;
  HeadRows values;
  int key_size;
  int value_size;
  float scale;
  float softcap;  // if not 0, a score becomes softcap * tanh(score / softcap)
  DType dtype;
  DType mask_dtype;
};

// The keys that a query sees: those from begin to end, under its row of the mask if that is set. A
// mask of bytes hides the keys at its zeros, and a mask of floats is added to the scores.
struct Visible {
  int32_t begin;
  int32_t end;
  const std::byte* mask;
};

struct Query {
  const std::byte* values;
  std::byte* out;
  Visible visible;
  float sink;  // the score of one more key, whose value is zero; or minus infinity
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

// What a loop can do to each element. The operands are a, b and c, and a comparison gives 0 or 1.
// multiply_add is a * b + c, where is a ? b : c, and sum is of a, or of a * b. The last two take
// matrices: a b, and the x with a x = b, where a is taken as lower triangular with a diagonal of 1.
// clang-format off
#define WOQ_LOOP_OPERATIONS(X)                                                            \
  X(copy) X(add) X(subtract) X(multiply) X(divide) X(multiply_add)                        \
  X(maximum) X(minimum) X(less) X(less_equal) X(equal) X(where)                           \
  X(exp) X(log) X(log1p) X(sqrt) X(rsqrt) X(sigmoid) X(silu) X(tanh) X(gelu) X(gelu_tanh) \
  X(sum) X(largest) X(add_integers) X(matrix_product) X(solve_lower)
// clang-format on

#define WOQ_ENUMERATOR(name) name,
enum class Operation : int32_t { WOQ_LOOP_OPERATIONS(WOQ_ENUMERATOR) };
#undef WOQ_ENUMERATOR

// Matrices are fp32. The rows of b and of the result are dense, and a multiple of this long.
inline constexpr int kMatrixCols = 16;

// A matrix of any strides, which count bytes. Integers are read as floats, and only uint8 among
// them is written.
struct Strided {
  std::byte* data;
  int64_t row_stride;
  int64_t col_stride;
  DType dtype;
};

// One operation on matrices of one shape. A reduction runs along the rows if out's row_stride is 0
// and its col_stride is not, and otherwise along each row.
struct Elements {
  Operation operation;
  int operand_count;
  int64_t rows;
  int64_t cols;
  Strided out;
  Strided operands[3];
  int64_t depth = 0;  // of a matrix product: a has this many columns, and b this many rows
};

// GELU by tanh is x * (1 + tanh(u)) / 2, which is x * sigmoid(2u). These are 2u's terms.
inline constexpr float kGeluLinear = 1.59576912F;
inline constexpr float kGeluCubic = 0.0713548163F;

// out = g * sigmoid(alpha * g + cubic * g^3) * (u + up_offset), with g <= limit and |u| <= limit.
struct Gate {
  float alpha;
  float limit;
  float up_offset;
  float cubic = 0;
};

struct Stages {
  int many_queries;  // what attend_many takes at most

  // Up to kFewQueries that see the same range of keys, on at most kChunkKeys of those. Each
  // writes a Partial and its sums, `stride` floats after the last one's. Each of the two products
  // fetches one of `ahead`.
  void (*attend_few)(const Head& head, const Query* queries, int count, int begin, int end,
                     const Ahead (&ahead)[2], float* partials, int64_t stride);
  // Joins the `count` consecutive partials of a query.
  void (*join)(const float* partials, int count, int value_size, const Query& query, DType dtype);
  void (*attend_many)(const Head& head, const Query* queries, int count);

  // An element's bits do not depend on the rows and columns that are computed with it.
  void (*compute)(const Elements& elements);
  void (*gate)(const Gate& gate, const float* g, const float* u, int64_t size, std::byte* out,
               DType dtype);
};

// Those of the widest instruction set that this machine may use.
const Stages& host_stages();
const Stages& stages_of(const Machine& machine);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_STAGES_H_
