// Runs a call on a described machine, with a plan of the test's choosing.
#ifndef WOQ_TEST_SUPPORT_RUNNER_H_
#define WOQ_TEST_SUPPORT_RUNNER_H_

#include <optional>
#include <string>
#include <vector>

#include "base/names.h"
#include "plan/machine.h"
#include "plan/plan.h"
#include "runtime/linear.h"
#include "support/call.h"
#include "support/reference.h"

namespace woq::test {

// Those that this process may use, and their engines.
std::vector<Isa> usable_isas();
std::vector<const Engine*> engines_of(Isa isa);

// The host as WOQGEMM_ISA would leave it, but with CPUs enough for any count of threads.
Machine machine_up_to(Isa isa);

std::string label(const Engine& engine);

inline Folds folds_of(const Engine& engine) {
  if (!engine.folds_to_integers()) return Folds::kNever;
  return engine.uses_tiles() ? Folds::kInTiles : Folds::kInVectors;
}

// Packs into memory that lies against an unmapped page.
Tensor pack_guarded(const Weight& weight, const Placement& placement = {}, int threads = 1);

inline PackedWeight view_packed(const Tensor& bytes) {
  return PackedWeight::view(bytes.data(), bytes.cols());
}

// Takes the weight as it is when the runner is made. Each run starts from a poisoned y.
class Runner {
 public:
  Runner(Call& call, const Machine& machine);

  const Problem& problem() const { return problem_; }
  Plan default_plan() const;
  std::vector<Plan> candidates() const;
  // For an engine that keeps the call's error bound, whether or not it is the fastest.
  std::optional<Plan> plan_for(const Engine& engine) const;

  void run(const Plan& plan);
  // Through woq_linear itself, which knows only the host.
  void run_public();

 private:
  Call& call_;
  Machine machine_;
  Tensor packed_;
  WeightView weight_;
  std::optional<WeightView> mxfp4_x_;
  LinearJob linear_;
  Problem problem_;
};

// Every choice in the plan, on one line.
std::string to_string(const Plan& plan);

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_RUNNER_H_
