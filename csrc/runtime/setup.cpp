#include "runtime/setup.h"

#include "runtime/registry.h"
#include "weight/check.h"

namespace woq {
namespace {

bool fits(const kernel::MultiplyStages& generated, const kernel::MultiplyStages& built,
          const Problem& problem, int32_t block) {
  return generated.version == built.version && generated.isa == built.isa &&
         generated.arithmetic == built.arithmetic && generated.format == built.format &&
         (generated.block == 0 || generated.block == block) &&
         (!generated.whole_blocks || problem.depth % block == 0) &&
         (generated.takes_zeros || !problem.has_zeros) &&
         (generated.takes_offsets || !problem.has_offsets);
}

}  // namespace

kernel::MultiplyStages stages_for(const Job& job, const Problem& problem, const Plan& plan) {
  const Engine& engine = *plan.numerics.engine;
  const kernel::MultiplyStages* built = built_multiply_stages(engine, problem.format);
  if (built == nullptr) {
    refuse("this build has no ", name_of(engine.isa), " ", name_of(engine.arithmetic),
           " engine for ", info_of(problem.format).name);
  }
  for (int i = 0; i < job.generated_count; ++i) {
    kernel::MultiplyStages stages = *job.generated[i];
    if (!fits(stages, *built, problem, plan.numerics.block)) continue;
    const auto fill = [](auto& stage, auto library) { stage = stage != nullptr ? stage : library; };
    fill(stages.convert, built->convert);
    fill(stages.fused, built->fused);
    fill(stages.dequantize, built->dequantize);
    fill(stages.multiply, built->multiply);
    fill(stages.add_outliers, built->add_outliers);
    fill(stages.enter, built->enter);
    fill(stages.leave, built->leave);
    return stages;
  }
  return *built;
}

}  // namespace woq
