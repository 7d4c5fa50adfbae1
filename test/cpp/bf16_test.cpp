// When bf16 arithmetic serves, and the ends of the range, where its instructions flush or overflow.
#include <algorithm>

#include "plan/numerics.h"
#include "suite.h"
#include "tables.h"

namespace woq::test {
namespace {

using Range = IsaTest;
WOQ_FOR_EACH_ISA(Range);

// Each product is an ordinary number, and exact, however far out its factors are. Column n takes
// x[n] alone, so no larger neighbour hides the loss of a small value.
TEST_P(Range, NoSubnormalOrHugeFactorIsLost) {
  const std::pair<int, int> exponents[] = {{-133, 100}, {-127, 20},  {-120, -5}, {-70, -32},
                                           {-60, -60},  {100, -127}, {64, 32},   {-20, 127}};
  for (const auto& [of_x, of_scale] : exponents) {
    for (Spec spec : variants_of(shaped(5, 20, 64))) {
      spec.weight.group_size = 32;
      if (spec.weight.format == Format::kNf4) continue;  // its values are not powers of two
      const bool is_mxfp4 = spec.weight.format == Format::kMxfp4;
      constexpr int kZeroAndTwo[][2] = {{0, 2}, {8, 10}, {0, 4}};
      const int* codes = kZeroAndTwo[static_cast<int>(spec.weight.format)];
      Call call(spec);
      for (int64_t n = 0; n < spec.n; ++n) {
        for (int64_t k = 0; k < spec.k; ++k) call.weight.set_code(n, k, codes[k == 3 * n ? 1 : 0]);
      }
      call.weight.scales.fill(is_mxfp4 ? of_scale + 127 : power_of_two(of_scale));
      call.x.fill(power_of_two(of_x));
      const double product = power_of_two(of_x + of_scale + 1);
      expect_exactly(call, [&](int64_t, int64_t) { return product; });
    }
  }
}

// A panel with a scale that cannot be folded takes another path than its neighbours.
TEST_P(Range, AScaleOutOfRangeLeavesTheBitsIndependentOfThePlan) {
  for (Spec spec : variants_of(shaped(18, 100, 300))) {
    spec.weight.group_size = 32;
    Call call(spec);
    for (const int64_t n : {17, 99}) {
      call.weight.scales.set(n, 5, spec.weight.format == Format::kMxfp4 ? 0 : 0x1p-127);
    }
    expect_right(call);
    Runner runner(call, machine());
    for (Plan plan : plans_of(runner)) {
      runner.run(plan);
      const std::vector<uint64_t> expected = call.y.bits();
      plan.nc = 48;
      runner.run(plan);
      EXPECT_TRUE(call.y.bits() == expected) << to_string(spec) << "\n" << to_string(plan);
    }
  }
}

TEST_P(Range, EachEngineGivesARowTheSameBitsForEveryM) {
  for (const Engine* engine : engines_of(GetParam())) {
    for (const int64_t group_size : {0, 16, 128}) {
      Spec spec = shaped(1, 20, 600);
      spec.weight.format = Format::kInt4;
      spec.weight.group_size = group_size;
      spec.precision = Precision::kInt8;  // which permits every engine
      spec.y_dtype = DType::kFloat32;
      std::vector<uint64_t> longest;
      for (const int64_t m : {70, 33, 32, 17, 16, 5, 1}) {
        spec.m = m;
        Call call(spec);
        Runner runner(call, machine());
        runner.run(runner.plan_for(*engine).value());  // NOLINT(bugprone-unchecked-optional-access)
        const std::vector<uint64_t> bits = call.y.bits();
        if (longest.empty()) longest = bits;
        ASSERT_TRUE(std::equal(bits.begin(), bits.end(), longest.begin()))
            << label(*engine) << " " << to_string(spec);
      }
    }
  }
}

class Choice : public testing::Test {
 protected:
  Choice() {
    machine_.isas = isas_up_to(Isa::kAmx);
    problem_.m = 256;
    problem_.x_dtype = problem_.y_dtype = DType::kBFloat16;
  }

  std::string engine() const { return label(choose_engine(problem_, machine_)); }

  Machine machine_;
  Problem problem_;
};

TEST_F(Choice, TilesServeFromFiveRows) {
  problem_.m = 4;
  EXPECT_EQ(engine(), "avx512_vnni_int16");
  problem_.m = 5;
  EXPECT_EQ(engine(), "amx_bf16");
}

TEST_F(Choice, ScalesAreFoldedOnlyWhereAWeightMayBeRounded) {
  problem_.format = Format::kInt4;
  problem_.group_size = 32;
  EXPECT_EQ(engine(), "amx_folded_bf16");
  for (const Precision precision : {Precision::kExact, Precision::kInt16}) {
    problem_.precision = precision;
    EXPECT_EQ(engine(), "amx_bf16");
  }
  problem_.precision = Precision::kAuto;
  for (const DType y : {DType::kFloat16, DType::kFloat32}) {
    problem_.y_dtype = y;
    EXPECT_EQ(engine(), "amx_bf16");
  }
  problem_.format = Format::kMxfp4;  // a power of two rounds nothing
  EXPECT_EQ(engine(), "amx_folded_bf16");
}

TEST_F(Choice, OperandsThatBf16CannotHoldStayInFp32WhenExact) {
  problem_.precision = Precision::kExact;
  problem_.has_zeros = true;
  EXPECT_EQ(engine(), "avx512_fp32");
  problem_.has_zeros = false;
  problem_.format = Format::kNf4;
  EXPECT_EQ(engine(), "avx512_fp32");
}

TEST_F(Choice, XIsRoundedToBf16OnlyOnRequest) {
  problem_.x_dtype = DType::kFloat16;
  EXPECT_EQ(engine(), "avx512_vnni_int16");
  problem_.x_dtype = DType::kFloat32;
  EXPECT_EQ(engine(), "avx512_fp32");
  problem_.precision = Precision::kInt8;
  EXPECT_EQ(engine(), "amx_folded_int8");
  problem_.precision = Precision::kBf16;
  EXPECT_EQ(engine(), "amx_bf16");
}

TEST_F(Choice, Int8PrecisionFoldsToBytesOnceTheRowsPayForIt) {
  problem_.x_dtype = problem_.y_dtype = DType::kFloat32;
  problem_.precision = Precision::kInt8;
  problem_.format = Format::kInt4;
  for (const int64_t m : {32, 512}) {
    problem_.m = m;
    problem_.group_size = 128;
    EXPECT_EQ(engine(), m == 32 ? "amx_int8" : "amx_folded_int8");
    problem_.group_size = 32;
    for (const Format format : {Format::kQ4_K, Format::kNf4, Format::kFp8, Format::kInt4}) {
      problem_.format = format;
      EXPECT_EQ(engine(), m == 32 ? "amx_folded_bf16" : "amx_folded_int8");
    }
  }
  problem_.batch_invariant = true;
  EXPECT_EQ(engine(), "amx_folded_bf16");
}

TEST_F(Choice, TheBf16DotProductServesOnlyWhereItIsFast) {
  machine_.isas &= ~bit_of(Isa::kAmx);
  problem_.precision = Precision::kExact;
  machine_.target.fast_bf16_dot = false;
  EXPECT_EQ(engine(), "avx512_fp32");
  machine_.target.fast_bf16_dot = true;
  EXPECT_EQ(engine(), "avx512_bf16_bf16");
}

// An engine that is never chosen would only lengthen the build.
TEST_F(Choice, EveryEngineIsChosenForSomeProblem) {
  problem_.group_size = 32;
  for (const Engine& candidate : kEngines) {
    machine_.isas = isas_up_to(candidate.isa);
    for (const Format format : kLayout1Formats) {
      if (!candidate.takes(format)) continue;
      problem_.format = format;
      bool chosen = false;
      for (const Precision precision : kPrecisions) {
        for (const DType dtype : kActivationTypes) {
          problem_.precision = precision;
          problem_.x_dtype = problem_.y_dtype = dtype;
          for (const int64_t m : {5, 256}) {
            problem_.m = m;
            for (const char* target : {"zen5", "sapphire-rapids"}) {
              machine_.target = target_named("target", target);
              chosen = chosen || engine() == label(candidate);
            }
          }
        }
      }
      EXPECT_TRUE(chosen) << label(candidate) << " " << label(format);
    }
  }
}

}  // namespace
}  // namespace woq::test
