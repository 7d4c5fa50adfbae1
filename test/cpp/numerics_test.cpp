// What each precision promises, and the promise that the bits depend on nothing but the engine.
#include <algorithm>
#include <cmath>

#include "suite.h"

namespace woq::test {
namespace {

double relative_error(const Tensor& y, const Reference& reference) {
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < y.rows() * y.cols(); ++i) {
    error += std::pow(y.get(i / y.cols(), i % y.cols()) - reference.values[i], 2);
    size += std::pow(reference.values[i], 2);
  }
  return std::sqrt(error / size);
}

// The checks that everything else rests on must themselves be able to fail.
TEST(Checker, NoticesOneMissingProductUnderEveryPrecision) {
  for (const Precision precision : kPrecisions) {
    Spec spec = shaped(4, 16, 64);
    spec.precision = precision;
    Call call(spec);
    const Reference reference(call);
    Runner(call, machine_up_to(Isa::kPortable)).run_public();
    EXPECT_EQ(find_error(call.y, reference), "");
    for (int64_t m = 0; m < spec.m; ++m) call.x.set(m, 63, 0);
    Runner(call, machine_up_to(Isa::kPortable)).run_public();
    EXPECT_NE(find_error(call.y, reference), "") << label(precision);
  }
}

TEST(Checker, NoticesAnUnwrittenElementAndAStrayWrite) {
  Placement padded;
  padded.padding = 1;
  Tensor y(DType::kFloat16, 2, 1, padded);
  y.set(0, 0, 1);
  EXPECT_NE(find_error(y, {1, 1}, {kInf, kInf}), "");
  y.set(1, 0, 1);
  EXPECT_EQ(find_error(y, {1, 1}, {0, 0}), "");
  y.set(0, 1, 1);
  EXPECT_NE(find_error(y, {1, 1}, {0, 0}), "");
}

class Accuracy : public IsaTest {
 protected:
  static void expect_typical_error(Call& call, double limit) {
    const Reference reference(call);
    expect_each(call, [&] {
      const double error = relative_error(call.y, reference);
      return error < limit ? "" : "the relative error is " + testing::PrintToString(error);
    });
  }

  // In every format, each output is within 1% of the sum of its terms' magnitudes, as in dense
  // bf16.
  template <typename X, typename W>
  static void expect_no_loss(int64_t m, X x, W w) {
    constexpr int64_t kN = 20;
    constexpr int64_t kK = 256;
    Tensor values(DType::kFloat32, kN, kK);
    values.generate(w);
    for (int id = 0; id < kFormatCount; ++id) {
      const auto format = static_cast<Format>(id);
      Spec spec = shaped(m, kN, kK);
      spec.weight.format = format;
      Call call(spec);
      call.x.generate(x);
      for (const bool second : {false, true}) {
        call.spec.packed = second;
        call.weight = quantized(values, format, !second || !facts_of(format).takes_zeros);
        const ReferenceWeight weight(call.weight);
        std::vector<double> sums(m * kN);
        std::vector<double> bounds(m * kN);
        for (int64_t i = 0; i < m * kN; ++i) {
          for (int64_t k = 0; k < kK; ++k) {
            const double term = call.x.get(i / kN, k) * weight.values[i % kN * kK + k];
            sums[i] += term;
            bounds[i] += 0.006 * std::fabs(term);  // rounding y adds the rest
          }
        }
        expect_each(call, [&] { return find_error(call.y, sums, bounds); });
      }
    }
  }
};
WOQ_FOR_EACH_ISA(Accuracy);

TEST_P(Accuracy, WideRowsHaveTheTypicalErrorOfTheirPrecision) {
  struct Row {
    Precision precision;
    DType x;
    DType y;
    double limit;
  };
  // With a 16-bit y the limit is for two equal errors that add in quadrature: one is y's rounding.
  constexpr DType kFp32 = DType::kFloat32;
  const Row rows[] = {{Precision::kExact, DType::kBFloat16, kFp32, 1e-5},
                      {Precision::kAuto, kFp32, kFp32, 1e-5},
                      {Precision::kAuto, DType::kBFloat16, kFp32, 1e-5},
                      {Precision::kAuto, DType::kBFloat16, DType::kBFloat16, 2e-3 * std::sqrt(2)},
                      {Precision::kAuto, DType::kFloat16, DType::kFloat16, 2.5e-4 * std::sqrt(2)},
                      {Precision::kInt16, kFp32, kFp32, 1e-4},
                      {Precision::kInt8, kFp32, kFp32, 1e-2},
                      {Precision::kBf16, kFp32, kFp32, 3e-3}};
  for (const Row& row : rows) {
    for (const Format format : kLayout1Formats) {
      Spec spec = shaped(16, 48, 2048);
      spec.weight.format = format;
      spec.weight.group_size = format == Format::kInt8 ? 0 : 32;
      spec.precision = row.precision;
      spec.x_dtype = row.x;
      spec.y_dtype = row.y;
      Call call(spec);
      Random random(1);
      call.x.generate([&](int64_t, int64_t) { return random.bell(); });
      expect_typical_error(call, row.limit);
    }
  }
}

// W is the identity, so y is x as the kernels saw it. Without the guard, the small values of a
// strip would lose bits that x's own type has.
TEST_P(Accuracy, TheGuardKeepsSmallValuesExactWhenTheyAreTheMajority) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const int digits = dtype == DType::kBFloat16 ? 8 : 11;
    for (const int large_in_16 : {1, 7}) {
      Spec spec = shaped(14, 128, 128);
      spec.x_dtype = spec.y_dtype = dtype;
      Call call(spec);
      call.weight.codes.generate([](int64_t n, int64_t k) { return n == k ? 1.0 : 0.0; });
      call.weight.scales.fill(1);
      const double small = 1 + power_of_two(1 - digits);  // it needs its last bit
      call.x.generate([&](int64_t m, int64_t k) {
        return k % 16 < large_in_16 ? 1.5 * power_of_two(static_cast<int>(m) + 1) : small;
      });
      expect_exactly(call, [&](int64_t m, int64_t n) { return call.x.get(m, n); });
    }
  }
}

TEST_P(Accuracy, ASmallValueBesideTwoLargeOnesSurvives) {
  Call call(shaped(1, 3, 3));
  call.weight.codes.generate([](int64_t n, int64_t k) { return n == k ? 1.0 : 0.0; });
  call.weight.scales.fill(1);
  call.x.generate([](int64_t, int64_t k) { return k < 2 ? 1000 : 0.01; });
  expect_exactly(call, [&](int64_t, int64_t n) { return call.x.get(0, n); });
}

// The large values are the majority, so only the sums can show that the small ones matter.
TEST_P(Accuracy, PrunedColumnsUnderLargeValuesKeepTheTypicalError) {
  for (const int64_t m : {1, 40}) {
    for (Spec spec : variants_of(shaped(m, 64, 1280))) {
      if (spec.weight.format == Format::kInt4) spec.weight.group_size = 32;
      Call call(spec);
      Random random(1);
      const auto is_pruned = [](int64_t k) { return k % 4 != 0; };
      for (int64_t k = 0; k < spec.k; ++k) {
        if (is_pruned(k)) call.weight.prune(k);
      }
      call.x.generate(
          [&](int64_t, int64_t k) { return random.bell() * (is_pruned(k) ? 1000 : 1); });
      expect_typical_error(call, 2e-3 * std::sqrt(2));
    }
  }
}

// Columns have 1, 2 or 32 weights where x is small, and ordinary neighbours.
TEST_P(Accuracy, AColumnThatMeetsOnlySmallValuesOfXSurvives) {
  Random random(1);
  expect_no_loss(
      6,
      [&](int64_t m, int64_t k) {
        return k % 8 == 5 ? 1e-3 * power_of_two(2 * static_cast<int>(m)) : 100 + random.bell();
      },
      [&](int64_t n, int64_t k) -> double {
        if (n == 3 || n == 19) return k == 5 + 8 * n ? 1 : 0;
        if (n == 4) return k == 5 || k == 141 ? 0.3 : 0;
        if (n == 5) return k % 8 == 5 ? 1 : 0;
        return n == 6 ? (k == 5 ? 1 : 1e-6 * random.bell()) : random.bell();
      });
}

// Each group has one large weight, which x avoids. Rows have one value, two, or all the others.
TEST_P(Accuracy, ARowThatMeetsOnlySmallWeightsSurvives) {
  Random random(1);
  expect_no_loss(
      6,
      [&](int64_t m, int64_t k) -> double {
        if (m < 4) return k == 41 * m + 1 || (m == 3 && k == 7) ? 1.5 : 0;
        return k % 16 == 0 ? 0 : m == 4 ? 1 : random.bell();
      },
      [&](int64_t n, int64_t k) {
        if (k % 16 == 0) return k % 128 == 0 ? 3.3 : 0.5;
        return n % 3 == 0 ? 0.004 : (n % 3 == 1 ? 0.004 : 0.1) * random.bell();
      });
}

// The groups share one scale, and differ only in the size of their codes.
TEST_P(Accuracy, SmallEightBitFloatsBesideLargeOnesKeepTheirBits) {
  Spec spec = shaped(40, 64, 512);
  spec.weight.format = Format::kFp8;
  spec.weight.group_size = 32;
  spec.weight.scales.extent = Extent::kScalar;
  spec.precision = Precision::kInt8;
  Call call(spec);
  call.weight.scales.fill(1);
  call.weight.codes.generate([](int64_t, int64_t k) { return k / 32 % 2 == 0 ? 0x7E : 0x30; });
  Random random(1);
  call.x.generate([&](int64_t, int64_t k) { return k / 32 % 2 == 0 ? 0 : random.bell(); });
  expect_typical_error(call, 1.3e-2);
}

// x is zero under the large groups, so a fold that rounded the small ones to their unit would show.
TEST_P(Accuracy, ASmallGroupBesideALargeOneKeepsItsBits) {
  for (const Precision precision : {Precision::kAuto, Precision::kInt8}) {
    Spec spec = shaped(40, 64, 512);
    spec.weight.format = Format::kInt4;
    spec.weight.group_size = 32;
    spec.precision = precision;
    Call call(spec);
    call.weight.scales.generate([](int64_t, int64_t g) { return g % 2 == 0 ? 3.3 : 1.1e-4; });
    Random random(1);
    call.x.generate([&](int64_t, int64_t k) { return k / 32 % 2 == 0 ? 0 : random.bell(); });
    expect_typical_error(call, precision == Precision::kAuto ? 2e-3 * std::sqrt(2) : 1.3e-2);
  }
}

// K ends in a block's first group. The second has parameters, but no weight.
TEST_P(Accuracy, AGroupBeyondKDoesNotCoarsenAFold) {
  for (int id = 0; id < kFormatCount; ++id) {
    const auto format = static_cast<Format>(id);
    if (facts_of(format).block_size == 0) continue;
    for (const bool packed : {true, false}) {
      Spec spec = shaped(40, 256, 12);
      spec.weight.format = format;
      spec.packed = packed;
      spec.precision = Precision::kInt8;
      spec.x_dtype = spec.y_dtype = DType::kFloat32;
      Call call(spec);
      call.x.generate([](int64_t m, int64_t k) { return m % 12 == k ? 1.0 : 0.0; });
      expect_right(call);
    }
  }
}

// Winograd's inner product adds a value of x to a weight in 16 bits. A lone value fills its strip's
// range, and so does a weight whose scale is just under a power of two.
TEST_P(Accuracy, TheLargestXBesideTheLargestWeightsDoesNotOverflow) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const double x : {1.5, 1.5078125, 1.9921875, -1.5, -1.9921875}) {
      Spec spec = shaped(16, 16, 128);
      spec.precision = Precision::kBf16;
      spec.x_dtype = dtype;
      spec.y_dtype = DType::kFloat32;
      Call call(spec);
      call.weight.codes.generate([](int64_t n, int64_t) { return n % 2 == 0 ? 127.0 : -128.0; });
      call.weight.scales.fill(0.996);
      call.x.generate([&](int64_t m, int64_t k) {
        return k == m ? x : k % 8 == 7 || k < 16 ? x / 32 : 0;
      });
      expect_right(call);
    }
  }
}

// Whole and short strips of the longest kind, whole and short tiles, and groups that are left over.
TEST_P(Accuracy, ManyRowsOfBytesOverSeveralLongStrips) {
  for (const Scales scales : {Scales::kAny, Scales::kWideRange}) {
    for (const Format format : {Format::kInt8, Format::kInt4, Format::kFp8}) {
      Spec spec = shaped(format == Format::kInt4 ? 113 : 70, 40, 1008);
      spec.precision = Precision::kInt8;
      spec.x_values = Values::kOutliers;
      spec.y_dtype = DType::kFloat32;
      spec.weight.format = format;
      spec.weight.group_size = 48;
      spec.weight.scale_values = scales;
      spec.k += format == Format::kInt8 ? 100 : 0;
      Call call(spec);
      expect_right(call);
    }
  }
}

TEST_P(Accuracy, RowsDoNotAffectEachOther) {
  for (const double intruder : {kNan, kInf, 1e30, 1e4}) {
    for (const Spec& spec : variants_of(shaped(9, 20, 200))) {
      Call call(spec);
      Runner runner(call, machine());
      runner.run(runner.default_plan());
      std::vector<uint64_t> expected = call.y.bits();
      call.x.set(4, 130, intruder);
      runner.run(runner.default_plan());
      const std::vector<uint64_t> got = call.y.bits();
      std::copy_n(got.begin() + 4 * spec.n, spec.n, expected.begin() + 4 * spec.n);
      EXPECT_TRUE(got == expected) << to_string(spec);
      EXPECT_EQ(find_error(call.y, Reference(call)), "") << to_string(spec);
    }
  }
}

// Column n has the scale code n. x is sized to keep y within range at each end in turn.
TEST_P(Accuracy, EveryE8m0CodeScalesEveryE2m1Code) {
  for (const Spec& base : variants_of(shaped(16, 256, 32))) {
    if (base.weight.format != Format::kMxfp4) continue;
    for (const double size : {0x1p-4, 0x1p20}) {
      Call call(base);
      call.weight.scales.generate([](int64_t n, int64_t) { return static_cast<double>(n); });
      for (int64_t n = 0; n < base.n; ++n) {
        for (int k = 0; k < base.k; ++k) call.weight.set_code(n, k, k % 16);
      }
      call.x.generate([&](int64_t m, int64_t k) { return m == k ? size : 0; });
      expect_right(call);
    }
  }
}

TEST_P(Accuracy, AnMxfp4XIsNeverRounded) {
  for (const int64_t m : {1, 19}) {
    for (Spec spec : variants_of(shaped(m, 20, 161))) {
      if (spec.precision == Precision::kExact) spec.precision = Precision::kInt8;
      spec.mxfp4_x = true;
      spec.y_dtype = DType::kFloat32;
      Call call(spec);
      if (spec.weight.format != Format::kMxfp4) {
        expect_right(call);
        continue;
      }
      // The scales are near each other, so every sum of products fits fp32.
      const Reference reference(call);
      expect_exactly(call, [&](int64_t i, int64_t n) { return reference.values[i * spec.n + n]; });
    }
  }
}

using SameBits = IsaTest;
WOQ_FOR_EACH_ISA(SameBits);

Spec with_several_segments(int64_t m, int64_t n) {
  Spec spec = shaped(m, n, 2200);
  spec.weight.group_size = 64;
  spec.weight.zeros = {Extent::kGroup, DType::kUInt8, {}};
  spec.x_values = Values::kOutliers;
  return spec;
}

// An fp32 y shows every bit. Only `auto` needs a 16-bit y to use its faster engines.
Spec showing_most_bits(Spec spec) {
  if (spec.precision != Precision::kAuto) spec.y_dtype = DType::kFloat32;
  return spec;
}

TEST_P(SameBits, ForAnyNumberOfThreads) {
  for (const Spec& base : {with_several_segments(1, 70), with_several_segments(18, 40)}) {
    for (const Spec& spec : variants_of(base)) {
      Call call(showing_most_bits(spec));
      Runner runner(call, machine());
      for (Plan plan : plans_of(runner)) {
        runner.run(plan);
        const std::vector<uint64_t> serial = call.y.bits();
        for (const int threads : {2, 3, 7, 64}) {
          plan.threads = threads;
          plan.split_k = threads != 2;
          runner.run(plan);
          ASSERT_TRUE(call.y.bits() == serial) << to_string(spec) << "\n" << to_string(plan);
        }
      }
    }
  }
}

TEST_P(SameBits, ForEveryCandidatePlanOfAnEngine) {
  std::vector<Spec> specs = variants_of(with_several_segments(18, 40));
  specs.push_back(shaped(64, 1024, 256));
  for (Spec& spec : specs) {
    spec.threads = 3;
    Call call(showing_most_bits(spec));
    const Reference reference(call);
    Runner runner(call, machine());
    const Plan best = runner.default_plan();
    runner.run(best);
    const std::vector<uint64_t> expected = call.y.bits();
    for (const Plan& plan : runner.candidates()) {
      runner.run(plan);
      ASSERT_EQ(find_error(call.y, reference), "") << to_string(spec) << "\n" << to_string(plan);
      ASSERT_TRUE(plan.numerics.engine != best.numerics.engine || call.y.bits() == expected)
          << to_string(spec) << "\n"
          << to_string(plan);
    }
  }
}

TEST_P(SameBits, ForEveryMWhenBatchInvariant) {
  for (Spec spec : variants_of(with_several_segments(35, 5))) {
    spec.k = 1100;
    spec.batch_invariant = true;
    std::vector<uint64_t> longest;
    for (; spec.m > 0; --spec.m) {
      Call call(showing_most_bits(spec));
      Runner runner(call, machine());
      runner.run(runner.default_plan());
      const std::vector<uint64_t> bits = call.y.bits();
      if (longest.empty()) longest = bits;
      ASSERT_TRUE(std::equal(bits.begin(), bits.end(), longest.begin())) << to_string(spec);
    }
  }
}

}  // namespace
}  // namespace woq::test
