#include "program/critical_path.h"

#include "base/rounding.h"
#include "plan/cost.h"
#include "plan/planner.h"
#include "plan/simulation.h"
#include "program/experts.h"
#include "program/loop.h"
#include "program/top.h"
#include "runtime/job.h"

namespace woq::program {
namespace {

constexpr double kOperationsPerCycle = 4;
// To post a step and to count its threads home: some ten cache lines that cross the chip.
constexpr double kSharingCycles = 2000;

class Modeller {
 public:
  Modeller(const Machine& machine, int threads, const int64_t* arguments)
      : machine_(machine), threads_(threads), arguments_(arguments) {}

  ModelledStep operator()(const ProductStep& step) const {
    // Siblings of one format are one problem. Any others are planned apart, in the same step.
    std::vector<Problem> problems;
    for (const ProductStep::Linear& linear : step.linears) {
      const Problem own =
          problem_for(WeightView(address_of(linear.packed, arguments_), linear.packed.sizes[1]),
                      step.x, step.arithmetic);
      if (problems.empty() || problems.back().format != own.format) {
        problems.push_back(own);
      } else {
        problems.back().n += own.n;
      }
    }
    return multiply(problems);
  }

  // As if each token went to experts of its own, all like the first.
  ModelledStep operator()(const ExpertsStep& step) const {
    const Experts experts{
        matrix_of(step.packed, arguments_), matrix_of(step.extents, arguments_), {}, step.gate};
    std::vector<Problem> problems;
    for (const Projection projection : {kGate, kDown}) {
      Problem& problem = problems.emplace_back(
          problem_for(weight_of(experts, 0, projection), step.x, step.arithmetic));
      problem.n *= problem.m * step.index.sizes[1] * (projection == kGate ? 2 : 1);
      problem.m = 1;
    }
    return multiply(problems);
  }

  ModelledStep operator()(const AttentionStep& step) const {
    return share(load_of(attention_of(step, arguments_)));
  }
  ModelledStep operator()(const AppendStep& step) const {
    const int64_t* sizes = step.added.sizes;
    return share({sizes[0] * sizes[1], sizes[0] * sizes[1] * sizes[2] * sizes[3]});
  }
  ModelledStep operator()(const TopStep& step) const {
    return share(top_load(step.x.sizes[0], step.x.sizes[1]));
  }
  ModelledStep operator()(const LoopStep& step) const { return share(load_of(step)); }

 private:
  Problem problem_for(const WeightView& weight, const Operand& x, Arithmetic arithmetic) const {
    Layer layer;
    layer.weights[0] = &weight;
    Job job;
    job.x = matrix_of(x, arguments_);
    job.layers = &layer;
    job.layer_count = 1;
    job.y_dtype = x.dtype;
    job.precision = arithmetic.precision;
    job.batch_invariant = arithmetic.batch_invariant;
    Problem problem = problem_of(job);
    problem.threads = threads_;
    return problem;
  }

  // One thread converts x, as it does a single row.
  ModelledStep multiply(const std::vector<Problem>& problems) const {
    ModelledStep result{0, 1, 0};
    for (const Problem& problem : problems) {
      const Plan plan = make_plan(problem, machine_);
      result.threads = std::max(result.threads, plan.threads);
      result.cycles += convert_cycles(problem, 1) + simulate(problem, machine_, plan).cycles +
                       (plan.threads > 1 ? kSharingCycles : 0);
    }
    return result;
  }

  ModelledStep share(const Load& load) const {
    const int used = load.threads(threads_, /*in_team=*/true);
    const double task = static_cast<double>(load.operations) / static_cast<double>(load.tasks);
    return {0, used,
            task * static_cast<double>(ceil_div(load.tasks, used)) / kOperationsPerCycle +
                (used > 1 ? kSharingCycles : 0)};
  }

  const Machine& machine_;
  int threads_;
  const int64_t* arguments_;
};

}  // namespace

std::vector<ModelledStep> model_steps(const std::vector<Call>& calls, const Machine& machine,
                                      int threads) {
  std::vector<ModelledStep> steps;
  for (const Call& call : calls) {
    for (const Step& step : call.program->steps) {
      steps.push_back(std::visit(Modeller(machine, threads, call.arguments), step));
      steps.back().kind = static_cast<int>(step.index());
    }
  }
  return steps;
}

}  // namespace woq::program
