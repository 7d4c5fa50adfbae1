// The operators that load and run programs, whose schemas are in python/woqgemm/program/native.py.
// A program's number is its address, and its arguments are addresses too: only that module, which
// keeps all of them alive, may call these.
#include <memory>

#include "arguments.h"
#include "base/refuse.h"
#include "described_machine.h"
#include "program/critical_path.h"

namespace woq::ops {
namespace {

using program::Program;

Program* program_at(int64_t number) {
  return reinterpret_cast<Program*>(number);  // NOLINT(*-no-int-to-ptr)
}

void load_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  auto loaded = std::make_unique<Program>(program::parse(Stack(values).take<std::string>()));
  values[0] = torch::stable::detail::from(reinterpret_cast<int64_t>(loaded.release()));
}

void drop_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  delete program_at(Stack(values).take<int64_t>());
}

// Each call is a program's number, a count, and that many arguments.
std::vector<program::Call> read_calls(Tensor& tensor) {
  const ConstMatrix view = view_flat("calls", tensor);
  if (view.dtype != DType::kInt64) refuse("calls must be int64");
  const auto* next = static_cast<const int64_t*>(view.data);
  std::vector<program::Call> calls;
  for (const int64_t* end = next + view.cols; next != end; next += 2 + next[1]) {
    if (end - next < 2 || next[1] > end - next - 2 ||
        next[1] < program_at(next[0])->argument_count) {
      refuse("call ", calls.size(), " lacks some of its program's arguments");
    }
    calls.push_back({program_at(next[0]), next + 2});
  }
  return calls;
}

void run_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto calls = stack.take<Tensor>();
  const auto timed = stack.take<bool>();
  program::StepSeconds seconds{};
  program::execute(read_calls(calls), thread_count(), timed ? &seconds : nullptr);
  std::vector<double> result(seconds.begin(), timed ? seconds.end() : seconds.begin());
  values[0] = torch::stable::detail::from(result);
}

// Gives the kind, the threads and the cycles of each step.
void model_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  auto calls = stack.take<Tensor>();
  const Machine machine = described_machine(stack.take<std::string>());
  std::vector<double> result;
  for (const auto& [kind, threads, cycles] :
       program::model_steps(read_calls(calls), machine, machine.cpus - machine.smt_siblings)) {
    result.insert(result.end(), {static_cast<double>(kind), static_cast<double>(threads), cycles});
  }
  values[0] = torch::stable::detail::from(result);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_load_program", noting_refusals<load_kernel>);
  m.impl("_drop_program", drop_kernel);
  m.impl("_model_programs", noting_refusals<model_kernel>);
  m.impl("_run_programs", noting_refusals<run_kernel>);
}

}  // namespace woq::ops
