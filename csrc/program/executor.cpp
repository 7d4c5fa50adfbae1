#include "program/executor.h"

#include <algorithm>
#include <chrono>

#include "base/parallel.h"
#include "program/experts.h"
#include "program/loop.h"
#include "program/product.h"
#include "program/top.h"

namespace woq::program {
namespace {

Heads heads_of(const Operand& operand, const int64_t* arguments) {
  if (operand.place == Place::kAbsent) return {};
  const bool described = operand.place == Place::kDescribed;
  const int64_t* sizes = described ? arguments + operand.slot + 1 : operand.sizes;
  const int64_t* strides = described ? sizes + 4 : operand.strides;
  const int64_t unit = described ? size_of(operand.dtype) : 1;
  return {address_of(operand, arguments),
          operand.dtype,
          sizes[0],
          sizes[1],
          sizes[2],
          sizes[3],
          strides[0] * unit,
          strides[1] * unit,
          strides[2] * unit};
}

// The weights of each product, in the order of the steps, and then none.
std::vector<Upcoming> weights_of(const std::vector<Call>& calls) {
  std::vector<Upcoming> all;
  for (const Call& call : calls) {
    for (const Step& step : call.program->steps) {
      const auto* product = std::get_if<ProductStep>(&step);
      if (product == nullptr) continue;
      Upcoming& weights = all.emplace_back();
      for (size_t i = 0; i < std::min<size_t>(product->linears.size(), Upcoming::kMostRuns); ++i) {
        weights.starts[i] = address_of(product->linears[i].packed, call.arguments);
        weights.sizes[i] = product->linears[i].packed.sizes[1];
      }
    }
  }
  all.emplace_back();
  return all;
}

// Runs on the team's leader, and each step shares out its work.
class Leader {
 public:
  Leader(Team& team, int threads, const Upcoming* weights)
      : team_(team), threads_(threads), next_weights_(weights) {
    team_.read_ahead(next_weights_);
  }

  void run_step(const Step& step, const int64_t* arguments) {
    arguments_ = arguments;
    std::visit(*this, step);
  }

  void operator()(const ProductStep& step) {
    team_.read_ahead(++next_weights_);
    products_.run_step(step, arguments_, stages_, threads_);
  }

  void operator()(const ExpertsStep& step) const {
    const Experts experts{matrix(step.packed),
                          matrix(step.extents),
                          {matrix(step.biases[0]), matrix(step.biases[1]), matrix(step.biases[2])},
                          step.gate};
    Options options;
    options.precision = step.arithmetic.precision;
    options.batch_invariant = step.arithmetic.batch_invariant;
    options.threads = threads_;
    run_experts(matrix(step.x), {matrix(step.index), matrix(step.weights)}, experts, matrix(step.y),
                options);
  }

  void operator()(const AttentionStep& step) const {
    attend(attention_of(step, arguments_), threads_);
  }

  void operator()(const AppendStep& step) const {
    append(heads_of(step.added, arguments_), heads_of(step.all, arguments_), threads_);
  }

  void operator()(const TopStep& step) const {
    select_top(matrix(step.x), step.sorted, matrix(step.values), matrix(step.columns), threads_);
  }

  void operator()(const LoopStep& step) const { run_loop(step, arguments_, stages_, threads_); }

 private:
  Matrix matrix(const Operand& operand) const { return matrix_of(operand, arguments_); }

  Team& team_;
  int threads_;
  const Upcoming* next_weights_;
  const Stages& stages_ = host_stages();
  const int64_t* arguments_ = nullptr;
  ProductRunner products_;
};

}  // namespace

Matrix matrix_of(const Operand& operand, const int64_t* arguments) {
  if (operand.place != Place::kArgument) return {};
  const int64_t size = size_of(operand.dtype);
  return {address_of(operand, arguments),
          operand.dtype,
          operand.sizes[0],
          operand.sizes[1],
          operand.strides[0] / size,
          operand.strides[1] / size};
}

Attention attention_of(const AttentionStep& step, const int64_t* arguments) {
  const auto heads = [&](const Operand& operand) { return heads_of(operand, arguments); };
  const int64_t ranges = step.mask.place == Place::kDescribed ? arguments[step.mask.slot + 8] : 0;
  return {heads(step.q),    heads(step.k),
          heads(step.v),    heads(step.out),
          heads(step.mask), matrix_of(step.sinks, arguments),
          step.scale,       step.softcap,
          step.causal,      reinterpret_cast<const int32_t*>(ranges)};  // NOLINT(*-no-int-to-ptr)
}

void execute(const std::vector<Call>& calls, int threads, StepSeconds* seconds) {
  using Clock = std::chrono::steady_clock;
  const std::vector<Upcoming> weights = weights_of(calls);
  threads = startable_threads(threads);
  Team::lead(threads, [&](Team& team) {
    Leader leader(team, threads, weights.data());
    for (const Call& call : calls) {
      for (const Step& step : call.program->steps) {
        const Clock::time_point start = seconds != nullptr ? Clock::now() : Clock::time_point{};
        leader.run_step(step, call.arguments);
        if (seconds == nullptr) continue;
        (*seconds)[step.index()] += std::chrono::duration<double>(Clock::now() - start).count();
      }
    }
  });
}

}  // namespace woq::program
