#include "support/draw.h"

#include <algorithm>
#include <iterator>

#include "tables.h"

namespace woq::test {
namespace {

constexpr DType kFloats[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64};
constexpr DType kIntegers[] = {DType::kInt8, DType::kUInt8, DType::kInt16, DType::kInt32,
                               DType::kInt64};

// Each power of two up to 2^top is as likely a range; many sizes are at or beside a multiple of 16.
int64_t draw_size(Random& random, int low, int top) {
  if (random.one_in(200)) return 0;
  const int64_t size = random.between(1, int64_t{1} << random.between(low, top));
  return size < 12 || random.one_in(2) ? size : (size + 8) / 16 * 16 + random.pick({-1, 0, 0, 1});
}

ParameterSpec draw_parameter(Random& random, DType dtype) {
  const Extent extent =
      random.pick({Extent::kScalar, Extent::kRow, Extent::kGroup, Extent::kGroup, Extent::kGroup});
  return {extent, dtype, draw_placement(random, false)};
}

// The first four take the most kinds of parameters, so they get half of the cases.
Format draw_format(Random& random) {
  static_assert(std::size(kFormats) == kFormatCount);
  return static_cast<Format>(random.one_in(2) ? random.between(0, 3)
                                              : random.between(4, kFormatCount - 1));
}

}  // namespace

Placement draw_placement(Random& random, bool writable) {
  Placement placement;
  placement.at_start = random.one_in(3);
  if (random.one_in(4)) placement.gap = static_cast<int>(random.between(1, 64));
  if (random.one_in(2)) return placement;
  placement.transposed = random.one_in(3);
  placement.step = random.pick({1, 1, 1, 1, 2, 3});
  placement.padding = random.pick({0, 0, 1, 5, 64});
  for (int* sense : {&placement.row_sense, &placement.col_sense}) {
    if (random.one_in(5)) *sense = writable ? -1 : random.pick({-1, -1, 0});
  }
  return placement;
}

WeightSpec draw_weight(Random& random, Format format, int64_t k) {
  const FormatFacts& facts = facts_of(format);
  WeightSpec spec;
  spec.format = format;
  spec.codes = draw_placement(random, false);
  spec.group_size = facts.group_size != 0
                        ? random.pick({0, facts.group_size})
                        : random.pick({0, 0, 0, 16, 32, 32, 48, 64, 96, 128, 128, 256, 384});
  spec.scales = draw_parameter(random, random.pick(kFloats));
  spec.scale_values =
      random.pick({Scales::kAny, Scales::kAny, Scales::kPowersOfTwo, Scales::kWideRange});
  if (random.one_in(40)) spec.scale_values = Scales::kOneNan;
  if (facts.block_size != 0) return spec;
  spec.pruned = random.one_in(4);
  spec.few_hot = random.one_in(3);
  if (facts.takes_zeros && random.one_in(2)) {
    const DType dtype = random.one_in(2) ? random.pick(kFloats) : random.pick(kIntegers);
    spec.zeros = draw_parameter(random, dtype);
    if (random.one_in(3)) spec.zero_values = random.pick({Zeros::kFractional, Zeros::kFarOut});
  }
  if (random.one_in(5)) spec.offsets = draw_parameter(random, random.pick(kFloats));
  if (random.one_in(5) && (spec.group_size != 0 || format == Format::kMxfp4)) {
    spec.g_idx = random.pick({GroupIndex::kInOrder, GroupIndex::kShuffled, GroupIndex::kUneven});
    spec.g_idx_dtype = k <= 16 * 128 ? random.pick(kIntegers) : DType::kInt32;
    spec.g_idx_placement = draw_placement(random, true);
  }
  return spec;
}

Spec draw_spec(Random& random, int64_t size_limit) {
  Spec spec;
  spec.seed = random.bits();
  do {
    spec.m = draw_size(random, 0, 8);
    spec.n = draw_size(random, 2, 9);
    spec.k = draw_size(random, 4, 13);
  } while (std::max<int64_t>(spec.m, 1) * std::max<int64_t>(spec.n, 1) *
               std::max<int64_t>(spec.k, 1) >
           size_limit);
  spec.weight = draw_weight(random, draw_format(random), spec.k);
  spec.packed = random.one_in(2);
  spec.mxfp4_x = random.one_in(spec.weight.format == Format::kMxfp4 ? 5 : 40);
  spec.x_values =
      random.one_in(2)
          ? random.pick({Values::kNormal, Values::kPositive})
          : random.pick({Values::kSparse, Values::kOutliers, Values::kFewSmall, Values::kFewHot,
                         Values::kWideRange, Values::kExtreme, Values::kNonFinite});
  spec.x_dtype = random.one_in(3) ? DType::kBFloat16 : random.pick(kActivationTypes);
  spec.y_dtype = random.one_in(2) ? spec.x_dtype : random.pick(kActivationTypes);
  spec.x_placement = draw_placement(random, false);
  spec.y_placement = draw_placement(random, true);
  if (random.one_in(2)) {
    const DType dtype = random.pick(kFloats);
    spec.bias = {Extent::kRow, dtype, draw_placement(random, false)};
  }
  spec.precision = random.one_in(4) ? Precision::kAuto : random.pick(kPrecisions);
  spec.batch_invariant = random.one_in(8);
  spec.threads = random.pick({1, 1, 1, 1, 2, 2, 3, 7});
  return spec;
}

Plan vary_plan(Random& random, Plan plan) {
  const Engine& engine = *plan.numerics.engine;
  const auto few = [&](int unit) { return static_cast<int32_t>(unit * random.between(1, 4)); };
  if (random.one_in(2)) plan.mc = few(random.pick({1, engine.mr}));
  if (random.one_in(4)) plan.m_chunk = few(plan.mc);
  if (random.one_in(2)) plan.nc = few(random.pick({kernel::kPanel, engine.nr}));
  if (random.one_in(2)) plan.kc = few(kernel::kMaxStrip);
  if (random.one_in(2)) plan.fused_rows = random.pick({0, plan.mc});
  plan.order = random.pick({kernel::LoopOrder::kVertical, kernel::LoopOrder::kHorizontal});
  plan.split_k = random.one_in(2);
  return plan;
}

}  // namespace woq::test
