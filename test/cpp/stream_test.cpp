// The streaming kernel is right, and gives the bits of its engine's other few-row kernel.
#include <iterator>

#include "base/registry.h"
#include "plan/planner.h"
#include "plan/tuning_json.h"
#include "suite.h"
#include "tables.h"

namespace woq::test {
namespace {

class Streaming : public IsaTest {};
WOQ_FOR_EACH_ISA(Streaming);

// K has one to three segments, of which some start within a block of 256.
Spec draw_few_rows(Random& random, Format format, int64_t rows) {
  Spec spec = shaped(rows, random.between(1, 70), 32 * random.between(2, 70));
  spec.seed = random.between(0, 1 << 30);
  spec.x_dtype = spec.y_dtype = DType::kFloat32;
  spec.x_values = random.pick(std::vector{Values::kNormal, Values::kOutliers, Values::kFewSmall,
                                          Values::kFewHot, Values::kNonFinite});
  spec.weight.format = format;
  spec.weight.group_size = info_of(format).group_size;
  if (spec.weight.group_size == 0) {
    spec.weight.group_size = random.pick(std::vector{0, 32, 64, 128, 256});
  }
  spec.weight.scales.dtype =
      random.pick(std::vector{DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  spec.weight.few_hot = spec.x_values == Values::kFewSmall;  // which the check must mend
  return spec;
}

TEST_P(Streaming, IsRightAndKeepsTheBits) {
  Machine zen = machine();
  zen.target = target_named("target", "zen5");
  Random random(22);
  for (const Engine* engine : engines_of(GetParam())) {
    for (size_t i = 0; i < std::size(kFormats); ++i) {
      const auto format = static_cast<Format>(i);
      if (built_stream_kernel(*engine, format) == nullptr) continue;
      for (const int64_t rows : {1, 1, 2, 3, 4, 5, 9}) {
        Spec spec = draw_few_rows(random, format, rows);
        spec.precision =
            engine->arithmetic == Arithmetic::kInt8 ? Precision::kInt8 : Precision::kBf16;
        SCOPED_TRACE(label(*engine) + " " + to_string(spec));
        Call call(spec);
        Runner runner(call, zen);
        Plan plan = runner.plan_for(*engine).value_or(Plan{});
        ASSERT_TRUE(plan.streams);
        runner.run(plan);
        EXPECT_EQ(find_error(call.y, Reference(call, Folds::kNever)), "");
        const auto streamed = call.y.bits();
        plan.streams = false;
        runner.run(plan);
        EXPECT_TRUE(call.y.bits() == streamed);
      }
    }
  }
}

TEST(StreamingPlan, IsATunedChoiceOnEveryTarget) {
  if (built_data_stages(Isa::kAvx2) == nullptr) GTEST_SKIP() << "built without AVX2";
  Machine machine;
  machine.isas = isas_up_to(Isa::kAvx2);
  Problem problem;
  problem.m = 1;
  problem.n = problem.depth = 2048;
  problem.precision = Precision::kBf16;
  for (const bool is_default : {false, true}) {
    machine.target = target_named("target", is_default ? "zen3" : "skylake");
    const std::vector<Plan> plans = candidate_plans(problem, machine);
    ASSERT_EQ(plans.front().streams, is_default);
    Choices choices = read_choices(write_choices(choices_of(plans.back())));
    EXPECT_EQ(plan_from(choices, problem, machine).value_or(plans.front()).streams, !is_default);
    choices.streams.reset();  // as in a table that has no such member
    EXPECT_EQ(plan_from(choices, problem, machine).value_or(plans.back()).streams, is_default);
  }

  Choices choices = choices_of(make_plan(problem, machine));
  const Plan streaming = make_plan(problem, machine);
  problem.has_zeros = true;  // the table's key does not tell
  EXPECT_FALSE(plan_from(choices, problem, machine).value_or(streaming).streams);
}

TEST(StreamingPlan, ComesBeforeAFoldWhereItServes) {
  Machine zen;
  zen.isas = isas_up_to(Isa::kAvx512Vnni);
  zen.target = target_named("target", "zen5");
  Problem problem;
  problem.n = problem.depth = 2048;
  problem.format = Format::kInt4;
  problem.group_size = 32;
  problem.precision = Precision::kBf16;
  problem.m = zen.target.streamed_rows;
  if (built_data_stages(Isa::kAvx512Vnni) == nullptr) GTEST_SKIP() << "built without AVX-512";
  EXPECT_TRUE(make_plan(problem, zen).streams);
  problem.has_zeros = true;
  EXPECT_TRUE(make_plan(problem, zen).numerics.engine->folds());

  problem.has_zeros = false;
  problem.format = Format::kQ6_K;
  problem.group_size = 16;
  EXPECT_TRUE(make_plan(problem, zen).streams);
  ++problem.m;
  EXPECT_TRUE(make_plan(problem, zen).numerics.engine->folds());
}

}  // namespace
}  // namespace woq::test
