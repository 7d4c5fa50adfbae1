// Small inputs on which quantized linears are known to go wrong: shapes, strides and values.
#include <array>
#include <cstdlib>
#include <memory>

#include "suite.h"

namespace woq::test {
namespace {

auto everywhere(double value) {
  return [value](int64_t, int64_t) { return value; };
}

Call ones(const Spec& spec) {
  Call call(spec);
  fill_with_ones(call.weight);
  call.x.fill(1);
  return call;
}

using Shapes = IsaTest;
WOQ_FOR_EACH_ISA(Shapes);

TEST_P(Shapes, EveryKIsSummedAndRoundedOnce) {
  for (const int64_t k : {1, 7, 33, 100, 4100}) {
    for (const int64_t m : {1, 17}) {
      for (const Spec& spec : variants_of(shaped(m, 3, k))) {
        Call call = ones(spec);
        expect_exactly(call, everywhere(static_cast<double>(k)));
      }
    }
  }
}

TEST_P(Shapes, ColumnsKeepTheirPlacesAcrossTiles) {
  for (const int64_t n : {16, 48, 65, 1024}) {
    for (Spec spec :
         {shaped(17, n, 128), shaped(17, n, 144), shaped(32, n, 128), shaped(32, n, 144)}) {
      for (const bool packed : {true, false}) {
        spec.packed = packed;
        Call call = ones(spec);
        call.weight.codes.generate(
            [](int64_t row, int64_t) { return static_cast<double>(row % 100); });
        expect_exactly(
            call, [&](int64_t, int64_t col) { return static_cast<double>(spec.k * (col % 100)); });
      }
    }
  }
}

TEST_P(Shapes, AKTailDoesNotReadTheNextRow) {
  for (const Spec& spec : variants_of(shaped(32, 2, 33))) {
    Call call = ones(spec);
    for (int64_t clean = 0; clean < spec.m; ++clean) {
      call.x.generate([&](int64_t row, int64_t) { return row == clean ? 1 : kNan; });
      expect_exactly(call, [&](int64_t row, int64_t) { return row == clean ? 33 : kNan; });
    }
  }
}

TEST_P(Shapes, AShortLastGroupCounts) {
  Spec base = shaped(5, 3, 4304);
  base.weight.group_size = 32;
  base.y_dtype = DType::kFloat32;
  for (const Spec& spec : variants_of(base)) {
    Call call = ones(spec);
    expect_exactly(call, everywhere(4304));
  }
}

TEST_P(Shapes, NoRowsOrColumnsWriteNothingAndNoDepthGivesTheBias) {
  for (Spec base : {shaped(0, 5, 32), shaped(5, 0, 32), shaped(5, 20, 0), shaped(0, 0, 0)}) {
    base.bias.extent = Extent::kRow;
    for (const Spec& spec : variants_of(base)) {
      Call call(spec);
      expect_exactly(call, [&](int64_t, int64_t n) { return call.bias.get(0, n); });
    }
  }
}

TEST(LargeShapes, TheLastColumnOfOverTwoBillionWeightsIsRight) {
  constexpr int64_t kN = 131136;
  constexpr int64_t kK = 16384;
  // Zeroed pages that are never written take no memory.
  const std::unique_ptr<void, decltype(&std::free)> codes(std::calloc(kN, kK / 2), &std::free);
  ASSERT_NE(codes, nullptr);
  std::memset(static_cast<uint8_t*>(codes.get()) + (kN - 1) * kK / 2, 0xBB, kK / 2);
  const float scale = 1;
  QuantizedWeight weight;
  weight.format = Format::kInt4;
  weight.codes = {codes.get(), DType::kUInt8, kN, kK / 2};
  weight.scales = {&scale, DType::kFloat32, 1, 1};
  Tensor x(DType::kBFloat16, 1, kK);
  x.fill(1);
  Tensor y(DType::kBFloat16, 1, kN);
  std::vector<double> expected(kN, -8 * kK);
  expected.back() = 3 * kK;

  woq_linear(x.view(), weight, y.view());
  EXPECT_EQ(find_error(y, expected, std::vector<double>(kN)), "");
  y.poison();
  woq_linear(x.view(), pack(weight), y.view());
  EXPECT_EQ(find_error(y, expected, std::vector<double>(kN)), "");
}

class Strides : public IsaTest {
 protected:
  // Few rows and many take different kernels.
  static void expect_no_effect(const std::function<void(Spec&)>& change) {
    for (Spec base : {shaped(2, 35, 200), shaped(19, 35, 200)}) {
      base.weight.group_size = 64;
      base.weight.zeros.extent = Extent::kGroup;
      base.bias.extent = Extent::kRow;
      for (const Spec& spec : variants_of(base)) {
        Spec changed = spec;
        change(changed);
        expect_same_bits(spec, changed);
      }
    }
  }

  static std::vector<Placement*> placements_of(Spec& spec) {
    return {&spec.x_placement,
            &spec.y_placement,
            &spec.bias.placement,
            &spec.weight.codes,
            &spec.weight.scales.placement,
            &spec.weight.zeros.placement};
  }
};
WOQ_FOR_EACH_ISA(Strides);

TEST_P(Strides, NoOperandNeedsAlignment) {
  for (const int gap : {1, 2, 4}) {
    expect_no_effect([gap](Spec& spec) {
      for (Placement* placement : placements_of(spec)) {
        placement->at_start = true;
        placement->gap = gap;
      }
    });
  }
}

// Unless a test says otherwise, each operand ends at the last byte before an unmapped page.
TEST_P(Strides, NothingBeforeAnOperandIsRead) {
  expect_no_effect([](Spec& spec) {
    for (Placement* placement : placements_of(spec)) placement->at_start = true;
  });
}

TEST_P(Strides, RowsOfXAndYMayBeApart) {
  expect_no_effect([](Spec& spec) { spec.x_placement.padding = spec.y_placement.padding = 1; });
  expect_no_effect([](Spec& spec) { spec.x_placement.padding = 6 * static_cast<int>(spec.k); });
}

TEST_P(Strides, XAndYMayBeTransposed) {
  expect_no_effect([](Spec& spec) { spec.x_placement.transposed = true; });
  expect_no_effect([](Spec& spec) { spec.y_placement.transposed = true; });
}

TEST_P(Strides, CodesMayBeTransposedOrSliced) {
  expect_no_effect([](Spec& spec) { spec.weight.codes.transposed = true; });
  expect_no_effect([](Spec& spec) { spec.weight.codes.padding = 200; });
  expect_no_effect([](Spec& spec) { spec.weight.codes.step = 2; });
}

// Whole panels and whole vectors of k, which the kernels for few rows read without packing.
TEST_P(Strides, FewRowsInPlaceGiveThePackedBitsWhateverScratchHeld) {
  Call litter(shaped(40, 1, 512));
  const std::array<int64_t, 3> shapes[] = {{1, 448, 0}, {2, 224, 0},  {3, 192, 32},  {4, 128, 64},
                                           {4, 320, 0}, {3, 256, 16}, {2, 1088, 128}};
  for (const auto& [m, k, group_size] : shapes) {
    for (const Format format : {Format::kInt8, Format::kInt4, Format::kMxfp4}) {
      Spec packed = shaped(m, 53, k);
      packed.weight.format = format;
      packed.weight.group_size = format == Format::kMxfp4 ? 32 : group_size;
      packed.precision = Precision::kInt16;
      packed.x_values = Values::kOutliers;
      packed.y_dtype = DType::kFloat32;
      for (const bool transposed : {false, true}) {
        Spec in_place = packed;
        in_place.packed = false;
        in_place.weight.codes.transposed = transposed;
        expect_right(litter);
        expect_same_bits(in_place, packed);
      }
    }
  }
}

TEST_P(Strides, EveryStrideMayBeNegative) {
  expect_no_effect([](Spec& spec) {
    for (Placement* placement : placements_of(spec)) placement->row_sense = -1;
  });
  expect_no_effect([](Spec& spec) {
    for (Placement* placement : placements_of(spec)) placement->col_sense = -1;
  });
}

TEST_P(Strides, AnExpandedXGivesTheBitsOfItsCopy) {
  for (Spec spec : variants_of(shaped(19, 20, 100))) {
    Call dense(spec);
    spec.x_placement.row_sense = 0;
    Call expanded(spec);
    dense.x.generate([&](int64_t m, int64_t k) { return expanded.x.get(m, k); });
    for (Call* call : {&dense, &expanded}) {
      Runner runner(*call, machine());
      runner.run(runner.default_plan());
    }
    EXPECT_TRUE(dense.y.bits() == expanded.y.bits()) << to_string(spec);
  }
}

TEST_P(Strides, EveryOtherScaleIsSkipped) {
  Spec base = shaped(1, 4, 32);
  base.weight.scales.placement.step = 2;
  for (const Spec& spec : variants_of(base)) {
    if (spec.weight.format == Format::kMxfp4) continue;  // E8M0 has no 0 and no 6
    Call call = ones(spec);
    call.weight.scales.generate([](int64_t n, int64_t) { return 2.0 * static_cast<double>(n); });
    expect_exactly(call, [](int64_t, int64_t n) { return 64.0 * static_cast<double>(n); });
  }
}

using Magnitudes = IsaTest;
WOQ_FOR_EACH_ISA(Magnitudes);

TEST_P(Magnitudes, AnUnscaledSumMayPassTheRangeOfFp16) {
  Spec spec = shaped(5, 3, 128);
  spec.x_dtype = spec.y_dtype = DType::kFloat16;
  Call call(spec);
  call.x.fill(8);
  call.weight.codes.fill(127);
  call.weight.scales.fill(0x1p-10);
  expect_exactly(call, everywhere(127));
}

TEST_P(Magnitudes, ScalesNeedNotHaveTheTypeOfX) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    Spec base = shaped(5, 20, 64);
    base.weight.scales.dtype = dtype;
    for (const Spec& spec : variants_of(base)) {
      Call call(spec);
      expect_right(call);
    }
  }
}

TEST_P(Magnitudes, TheLargestProductsDoNotOverflowAnInteger) {
  for (const Precision precision : kPrecisions) {
    for (const Format format : {Format::kInt8, Format::kInt4}) {
      for (const bool far_zero : {false, true}) {
        Spec spec = shaped(2, 1, 65536);
        spec.precision = precision;
        spec.weight.format = format;
        if (far_zero) spec.weight.zeros = {Extent::kRow, DType::kUInt8, {}};
        Call call(spec);
        call.x.generate([](int64_t m, int64_t) { return m == 0 ? 255 : -255; });  // all bits set
        call.weight.codes.fill(format == Format::kInt8 ? -128 : 0);
        call.weight.scales.fill(1);
        call.weight.zeros.fill(255);
        expect_right(call);
      }
    }
  }
}

// The bound takes the guard into account, so it does not grow with the outlier.
TEST_P(Magnitudes, AnOutlierDoesNotDrownItsNeighbours) {
  for (const double ratio : {10, 100, 1000, 10000, 100000}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      Spec spec = shaped(7, 16, 256);
      spec.x_dtype = spec.y_dtype = dtype;
      spec.weight.scale_values = Scales::kPowersOfTwo;
      Call call(spec);
      Random random(1);
      call.x.generate([&](int64_t, int64_t k) { return (k == 0 ? ratio : random.bell()) / 4; });
      for (int64_t n = 0; n < spec.n; ++n) call.weight.set_code(n, 0, 0);
      expect_right(call);
    }
  }
}

TEST_P(Magnitudes, ARowOfZerosGivesZeros) {
  for (Spec spec : variants_of(shaped(7, 20, 100))) {
    if (spec.precision == Precision::kExact && !spec.packed) spec.precision = Precision::kInt8;
    Call call(spec);
    call.x.fill(0);
    expect_exactly(call, everywhere(0));
  }
}

TEST_P(Magnitudes, ACodeAtItsZeroPointGivesZero) {
  Spec spec = shaped(1, 3, 32);
  spec.weight.format = Format::kInt4;
  spec.weight.zeros = {Extent::kGroup, DType::kUInt8, {}};
  Call call = ones(spec);
  call.weight.codes.fill(0x88);
  call.weight.zeros.fill(8);
  expect_exactly(call, everywhere(0));
}

TEST_P(Magnitudes, ActOrderTakesTheScaleOfEachKsOwnGroup) {
  Spec base = shaped(1, 3, 64);
  base.weight.group_size = 32;
  base.weight.g_idx = GroupIndex::kInOrder;
  for (const Spec& spec : variants_of(base)) {
    Call call = ones(spec);
    call.weight.g_idx.generate([](int64_t, int64_t k) { return static_cast<double>(k % 2); });
    for (int64_t n = 0; n < spec.n; ++n) {
      call.weight.scales.set(n, 1, spec.weight.format == Format::kMxfp4 ? 128 : 2);
    }
    call.x.generate([](int64_t, int64_t k) { return k == 1 ? 1.0 : 0.0; });
    expect_exactly(call, everywhere(2));
  }
}

}  // namespace
}  // namespace woq::test
