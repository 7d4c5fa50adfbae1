// Each engine's stages alone, on operands that the test lays out as templates/contract.h says.
#include <algorithm>
#include <array>

#include "base/registry.h"
#include "base/rounding.h"
#include "contract.h"
#include "suite.h"

namespace woq::test {
namespace {

using kernel::kPanel;

Tensor aligned_bytes(int64_t count) { return {DType::kUInt8, 1, round_up(count, 64)}; }

// The operands of one product. Whatever the contract does not define is poison.
class Operands {
 public:
  Operands(const Call& call, const Numerics& numerics, const kernel::MultiplyStages& stages,
           int layout)
      : call_(call), stages_(stages), engine_(*numerics.engine) {
    product_.rows = static_cast<int32_t>(call.spec.m);
    product_.panels = static_cast<int32_t>(ceil_div(call.spec.n, kPanel));
    product_.depth = static_cast<int32_t>(round_up(call.spec.k, kernel::kStep));
    product_.strip = numerics.strip;
    // A tile engine has its own loops over Kc, in either order.
    const bool horizontal = engine_.uses_tiles() && call.spec.seed % 2 == 1;
    product_.kc = engine_.uses_tiles() ? kernel::kMaxStrip : kKc;
    product_.order = horizontal ? kernel::LoopOrder::kHorizontal : kernel::LoopOrder::kVertical;
    const int64_t columns = 2 * round_up(horizontal ? call.spec.n : 1, engine_.nr);
    buffer_ = aligned_bytes(columns * product_.kc * engine_.value_bytes);
    product_.buffer = buffer_.data();
    lay_out_codes(layout);
    lay_out_groups();
    convert_x(numerics);
    Placement padded;
    padded.padding = 5;
    c_ = Tensor(DType::kFloat32, padded_rows(), int64_t{product_.panels} * kPanel, padded);
    if (!engine_.uses_tiles()) {
      c_.generate([&](int64_t, int64_t n) { return n < call.spec.n ? call.bias.get(0, n) : 0; });
    }
    product_.c = {static_cast<float*>(c_.view().data), c_.view().row_stride};
  }

  static constexpr int32_t kKc = 256;
  static constexpr int kLayouts = 3;

  // C starts as the bias, so that a kernel that overwrites it is found out. For a tile engine,
  // which must overwrite it, it starts as NaN.
  std::string run(bool fused, Tensor& y) {
    alignas(64) std::array<std::byte, 64> saved{};
    if (stages_.enter != nullptr) stages_.enter(saved.data(), product_.strip);
    if (fused) {
      stages_.fused(product_);
    } else {
      stages_.dequantize(product_);
      stages_.multiply(product_);
    }
    for (int32_t m = 0; m < product_.rows; ++m) {
      if (outliers_[m].empty()) continue;
      kernel::Product row = product_;
      row.c.values += m * row.c.ldc;
      stages_.add_outliers(row, outliers_[m].data(), static_cast<int32_t>(outliers_[m].size()));
    }
    if (stages_.leave != nullptr) stages_.leave(saved.data());
    y.generate([&](int64_t m, int64_t n) { return c_.get(m, n); });
    return c_.gaps_are_untouched() ? "" : "C was written between its rows";
  }

 private:
  int64_t padded_rows() const {
    return round_up(product_.rows, engine_.uses_tiles() ? kernel::kTileRows : 1);
  }

  int per_word() const { return call_.weight.format == Format::kInt8 ? 4 : 8; }

  void lay_out_codes(int layout) {
    const int64_t lines = product_.depth / per_word();
    const int64_t columns = int64_t{product_.panels} * kPanel;
    // As packed; panels with gaps in them; and one row-major matrix that is wider than N.
    const std::array<int64_t, 2> strides[kLayouts] = {
        {kPanel, lines * kPanel}, {kPanel + 3, lines * (kPanel + 3) + 7}, {columns + 9, kPanel}};
    const auto [ldb, panel_stride] = strides[layout];
    const int64_t words = (product_.panels - 1) * panel_stride + (lines - 1) * ldb + kPanel;
    Placement unaligned;
    unaligned.gap = layout;
    codes_ = Tensor(DType::kUInt8, 1, 4 * words, unaligned);
    const Tensor& source = call_.weight.codes;
    for (int64_t n = 0; n < columns; ++n) {
      for (int64_t byte = 0; byte < 4 * lines; ++byte) {
        const int64_t word = n / kPanel * panel_stride + byte / 4 * ldb + n % kPanel;
        const bool real = n < source.rows() && byte < source.cols();
        codes_.set(0, 4 * word + byte % 4, real ? source.get(n, byte) : 0);
      }
    }
    product_.b.codes = codes_.data();
    product_.b.ldb = ldb;
    product_.b.panel_stride = panel_stride;
  }

  void lay_out_groups() {
    const Weight& weight = call_.weight;
    const int64_t groups = weight.scales.cols();
    const auto lay_out = [&](const Tensor& from, Tensor& to, auto convert) -> const float* {
      if (!from.present()) return nullptr;
      to = Tensor(DType::kFloat32, product_.panels, groups * kPanel);
      to.generate([&](int64_t panel, int64_t at) {
        const int64_t n = panel * kPanel + at % kPanel;
        return n < from.rows() ? convert(from.get(n, at / kPanel)) : 0;
      });
      return static_cast<const float*>(to.view().data);
    };
    kernel::GroupTile& tile = product_.b.groups;
    tile.scales = lay_out(weight.scales, scales_, [&](double scale) {
      return weight.format == Format::kMxfp4 ? power_of_two(static_cast<int>(scale) - 127) : scale;
    });
    tile.zeros = lay_out(weight.zeros, zeros_, [&](double zero) {
      return weight.format == Format::kInt4 ? zero - 8 : zero;
    });
    tile.offsets = lay_out(weight.offsets, offsets_, [](double offset) { return offset; });
    tile.panel_stride = groups * kPanel;
    tile.span_stride = groups > 1 ? kPanel : 0;
    tile.shift = __builtin_ctz(kernel::span_of(groups > 1 ? weight.group_size : 0));
  }

  void convert_x(const Numerics& numerics) {
    kernel::Conversion how{};
    how.strip = numerics.strip;
    how.codes_per_word = per_word();
    how.bias = stages_.bias;
    how.unit = stages_.unit;
    how.reach = stages_.reach;
    how.guard_ratio = numerics.guard_ratio;
    how.power_of_two = numerics.power_of_two;
    // Each row has its values, then its strips, then a line of poison.
    const int64_t values = int64_t{kKc} * engine_.value_bytes;
    const int64_t lda = values + kKc / kernel::kStep * int64_t{sizeof(kernel::XStrip)} + 64;
    a_ = aligned_bytes(padded_rows() * lda);
    for (int32_t m = 0; m < product_.rows; ++m) {
      std::vector<float> x(product_.depth);
      for (int64_t k = 0; k < call_.spec.k; ++k) x[k] = static_cast<float>(call_.x.get(m, k));
      std::byte* row = a_.data() + m * lda;
      auto* strips = reinterpret_cast<kernel::XStrip*>(row + values);
      auto& outliers = outliers_.emplace_back(product_.depth);
      outliers.resize(
          stages_.convert(x.data(), product_.depth, how, row, strips, outliers.data()).outliers);
    }
    product_.a = {a_.data(), a_.data() + values, lda};
  }

  const Call& call_;
  const kernel::MultiplyStages& stages_;
  const Engine& engine_;
  kernel::Product product_{};
  Tensor a_, codes_, scales_, zeros_, offsets_, c_, buffer_;
  std::vector<std::vector<kernel::Outlier>> outliers_;
};

Spec draw_tile(Random& random, const Engine& engine, Format format, bool fused) {
  Spec spec;
  spec.seed = random.bits();
  spec.m = random.between(1, 2 * engine.mr + 1);
  spec.n = random.between(1, fused ? 5 * kPanel : engine.nr);
  spec.k = random.between(1, Operands::kKc);
  spec.weight.format = format;
  spec.weight.group_size = format == Format::kMxfp4 ? 32 : random.pick({0, 16, 32, 64, 128});
  if ((format == Format::kInt8 || format == Format::kInt4) && random.one_in(2)) {
    spec.weight.zeros = {Extent::kGroup, DType::kInt8, {}};
  }
  if (random.one_in(4)) spec.weight.offsets.extent = Extent::kGroup;
  spec.x_values = random.pick({Values::kNormal, Values::kPositive, Values::kOutliers});
  if (!engine.uses_tiles()) spec.bias.extent = Extent::kRow;
  spec.packed = false;
  // The strictest precision that the arithmetic serves, in the order of Arithmetic.
  constexpr std::array kServed = {Precision::kExact, Precision::kInt16, Precision::kInt8,
                                  Precision::kAuto,  Precision::kAuto,  Precision::kAuto,
                                  Precision::kInt8,  Precision::kAuto};
  spec.precision = kServed.at(static_cast<int>(engine.arithmetic));
  if (spec.precision == Precision::kInt16 && format == Format::kNf4)
    spec.precision = Precision::kBf16;
  if (spec.precision != Precision::kAuto) spec.x_dtype = spec.y_dtype = DType::kFloat32;
  return spec;
}

class MicroKernels : public IsaTest {
 protected:
  static void check(const Engine& engine, Format format, bool fused) {
    const kernel::MultiplyStages* stages = built_multiply_stages(engine, format);
    if (stages == nullptr || (fused ? stages->fused : stages->multiply) == nullptr) return;
    Random random(1);
    int ran = 0;
    for (int trial = 0; trial < 90; ++trial) {
      Call call(draw_tile(random, engine, format, fused));
      const std::optional<Plan> plan = Runner(call, machine()).plan_for(engine);
      if (!plan) continue;
      const int layout = trial % Operands::kLayouts;
      std::string error = Operands(call, plan->numerics, *stages, layout).run(fused, call.y);
      if (error.empty()) error = find_error(call.y, Reference(call, folds_of(engine)));
      ASSERT_EQ(error, "") << label(engine) << ", layout " << layout << ", "
                           << to_string(call.spec);
      ++ran;
    }
    EXPECT_GT(ran, 10) << label(engine) << " " << label(format);
  }
};
WOQ_FOR_EACH_ISA(MicroKernels);

TEST_P(MicroKernels, FusedTakeAnyLdbAndTails) {
  for (const Engine* engine : engines_of(GetParam())) {
    for (const Format format : kLayout1Formats) check(*engine, format, true);
  }
}

TEST_P(MicroKernels, BufferedTakeAnyLdbAndTails) {
  for (const Engine* engine : engines_of(GetParam())) {
    for (const Format format : kLayout1Formats) check(*engine, format, false);
  }
}

}  // namespace
}  // namespace woq::test
