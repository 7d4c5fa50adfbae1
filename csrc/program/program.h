// A program is a list of steps on strided memory. It holds no addresses: each run is given them, so
// that one program serves all the layers that compute alike. parse.cpp gives its text form.
#ifndef WOQ_PROGRAM_PROGRAM_H_
#define WOQ_PROGRAM_PROGRAM_H_

#include <woq/types.h>

#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "program/stages.h"

namespace woq::program {

inline constexpr int kMaxRank = 5;

enum class Place : int32_t {
  kAbsent,
  kArgument,   // `offset` bytes after the address that argument `slot` holds
  kDescribed,  // argument `slot` holds an address, then come 4 sizes, 3 strides and
               // Attention::ranges
  kLocal,      // `offset` bytes into the memory that a thread has for its chunk of a loop
  kConstant,   // `offset` holds the value itself
};

// Strides count bytes.
struct Operand {
  Place place = Place::kAbsent;
  DType dtype = DType::kFloat32;
  int32_t slot = 0;
  int32_t rank = 0;
  int64_t offset = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};
};

// The memory of an operand that is an argument, and of one that is a constant.
inline std::byte* address_of(const Operand& operand, const int64_t* arguments) {
  return reinterpret_cast<std::byte*>(  // NOLINT(*-no-int-to-ptr)
      arguments[operand.slot] + operand.offset);
}
inline std::byte* constant_of(const Operand& operand) {
  return reinterpret_cast<std::byte*>(const_cast<int64_t*>(&operand.offset));
}

struct Arithmetic {
  Precision precision;
  bool batch_invariant;
};

// All operands have out's sizes, but for the last two of an operation on matrices. Those two
// dimensions are a Stages::compute.
struct Instruction {
  Operation operation;
  int32_t part_dimension;  // the one that the loop's parts divide, or -1
  int32_t operand_count;
  Operand out, operands[3];
};

// y = x W^T + bias for each of the weights, which share one conversion of x.
//
// With an epilogue there are one or two weights of one shape, and pointwise instructions take each
// tile of their results. A local operand's offset is then the number of a buffer, and each y is the
// buffer with its weight's number.
struct ProductStep {
  static constexpr int kMostBuffers = 12;

  struct Linear {
    Operand packed, bias, y;
  };

  Arithmetic arithmetic;
  Operand x;
  std::vector<Linear> linears;
  std::vector<Instruction> epilogue;
};

// See experts.h.
struct ExpertsStep {
  Arithmetic arithmetic;
  Gate gate;
  Operand x, index, weights, packed, extents, biases[3], y;
};

// See attention.h.
struct AttentionStep {
  float scale, softcap;
  bool causal;
  Operand q, k, v, mask, sinks, out;
};

struct AppendStep {
  Operand added, all;
};

// The largest values of each row, in descending order if `sorted`, and their columns.
struct TopStep {
  bool sorted;
  Operand x, values, columns;
};

// Instructions of which no part depends on another part. A thread runs all of them on `chunk` parts
// at a time, so that what one leaves for the next stays in its cache.
struct LoopStep {
  int64_t parts, chunk;
  int64_t local_bytes;
  int64_t operations;  // see Load
  std::vector<Instruction> instructions;
};

using Step = std::variant<ProductStep, ExpertsStep, AttentionStep, AppendStep, TopStep, LoopStep>;

// In the order of Step's alternatives.
inline constexpr std::string_view kStepNames[] = {"product", "experts", "attention",
                                                  "append",  "top",     "loop"};

struct Program {
  std::vector<Step> steps;
  int64_t argument_count = 0;
};

// Refuses malformed text. Whether the operands lie within their memory is the caller's concern.
Program parse(std::string_view text);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_PROGRAM_H_
