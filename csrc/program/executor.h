// Runs programs, one after another, in one parallel region.
#ifndef WOQ_PROGRAM_EXECUTOR_H_
#define WOQ_PROGRAM_EXECUTOR_H_

#include <array>
#include <vector>

#include "program/attention.h"
#include "program/program.h"

namespace woq::program {

struct Call {
  const Program* program;
  const int64_t* arguments;  // the program's argument_count of them
};

// For each kind of step, in the order of kStepNames.
using StepSeconds = std::array<double, std::variant_size_v<Step>>;

// The bits do not depend on `threads`. If `seconds` is given, each step's time is added to it. A
// step that throws leaves the results of those before it.
void execute(const std::vector<Call>& calls, int threads, StepSeconds* seconds = nullptr);

// An operand, and a step, with the memory that these arguments give it.
Matrix matrix_of(const Operand& operand, const int64_t* arguments);
Attention attention_of(const AttentionStep& step, const int64_t* arguments);

}  // namespace woq::program

#endif  // WOQ_PROGRAM_EXECUTOR_H_
