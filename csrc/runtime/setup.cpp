#include "runtime/setup.h"

#include "base/names.h"
#include "base/refuse.h"
#include "base/registry.h"
#include "base/rounding.h"
#include "plan/blocking.h"

namespace woq {
namespace {

bool has_multiples_of(int32_t panels, const Job& job, const Problem& problem, const Plan& plan) {
  const auto divides = [&](int64_t columns) {
    return ceil_div(columns, kernel::kPanel) % panels == 0;
  };
  return panels == 1 ||
         (problem.storage == Storage::kPacked && divides(plan.nc) &&
          std::all_of(job.layers, job.layers + job.layer_count,
                      [&](const Layer& layer) { return divides(layer.weights[0]->n()); }));
}

bool fits(const kernel::MultiplyStages& generated, const kernel::MultiplyStages& built,
          const Problem& problem, int32_t strip) {
  return generated.version == built.version && generated.isa == built.isa &&
         generated.arithmetic == built.arithmetic && generated.format == built.format &&
         (generated.strip == 0 || generated.strip == strip) &&
         (!generated.whole_strips || problem.depth % strip == 0) &&
         (generated.takes_zeros || !problem.has_zeros) &&
         (generated.takes_offsets || !problem.has_offsets);
}

}  // namespace

kernel::MultiplyStages stages_for(const Job& job, const Problem& problem, const Plan& plan) {
  const Engine& engine = *plan.numerics.engine;
  const kernel::MultiplyStages* built = built_multiply_stages(engine, problem.format);
  if (built == nullptr) {
    refuse("this build has no ", name_of(engine), " engine for ", info_of(problem.format).name);
  }
  kernel::MultiplyStages stages = *built;
  for (int i = 0; i < job.generated_count; ++i) {
    const kernel::MultiplyStages& generated = *job.generated[i];
    if (!fits(generated, *built, problem, plan.numerics.strip) ||
        !has_multiples_of(generated.panel_multiple, job, problem, plan)) {
      continue;
    }
    const auto replace = [](auto& stage, auto other) { stage = other != nullptr ? other : stage; };
    replace(stages.convert, generated.convert);
    replace(stages.fused, generated.fused);
    replace(stages.dequantize, generated.dequantize);
    replace(stages.multiply, generated.multiply);
    replace(stages.add_outliers, generated.add_outliers);
    replace(stages.enter, generated.enter);
    replace(stages.leave, generated.leave);
    replace(stages.multiply_nk, generated.multiply_nk);
    replace(stages.multiply_kn, generated.multiply_kn);
    break;
  }
  if (problem.storage != Storage::kPacked && stages.multiply_nk == nullptr &&
      reads_in_place(engine, problem.format)) {
    // Every int16 engine converts x alike and sums exactly, so one pair of kernels serves them all.
    Engine avx2 = engine;
    avx2.isa = Isa::kAvx2;
    if (const kernel::MultiplyStages* shared = built_multiply_stages(avx2, problem.format)) {
      stages.multiply_nk = shared->multiply_nk;
      stages.multiply_kn = shared->multiply_kn;
    }
  }
  return stages;
}

}  // namespace woq
