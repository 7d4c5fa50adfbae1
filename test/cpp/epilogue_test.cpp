// The activation and the residual that woq_linear fuses into its store.
#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>

#include "support/reference.h"

namespace woq::test {
namespace {

constexpr DType kFloats[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

double activated(Activation activation, double v) {
  switch (activation) {
    case Activation::kNone:
      return v;
    case Activation::kRelu:
      return v < 0 ? 0 : v;
    case Activation::kGelu:
      return v / 2 * std::erfc(-v / std::sqrt(2.0));
    case Activation::kGeluTanh:
      return v / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v)));
    case Activation::kSilu:
      return v / (1 + std::exp(-v));
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-v));
    case Activation::kTanh:
      return std::tanh(v);
  }
  return kNan;
}

void multiply(Call& call, const Epilogue& epilogue) {
  const auto by = [&](const auto& weight) {
    if (call.spec.mxfp4_x) {
      woq_linear(call.mxfp4_x.view(), weight, call.y.view(), call.options(), epilogue);
    } else {
      woq_linear(ConstMatrix(call.x.view()), weight, call.y.view(), call.options(), epilogue);
    }
  };
  call.spec.packed ? by(pack(call.weight.view())) : by(call.weight.view());
}

// `residual` may be absent, or call.y.
std::string error_of(Call& call, Activation activation, const Tensor& residual) {
  Reference reference(call);
  for (size_t i = 0; i < reference.values.size(); ++i) {
    const double v = reference.values[i];
    const double added = residual.present() ? residual.get(i / call.spec.n, i % call.spec.n) : 0;
    const double result = activated(activation, v);
    reference.values[i] = result + added;
    // No activation is steeper than 1.13. Each is within 1e-6 of itself, and GELU's tail 2e-7 of v.
    reference.bounds[i] = 1.13 * reference.bounds[i] + 1e-6 * std::abs(result) +
                          2e-7 * std::abs(v) + 0x1p-24 * std::abs(result + added);
  }
  multiply(call, {activation, residual.view()});
  return find_error(call.y, reference);
}

Placement any_placement(Random& random) {
  Placement placement;
  placement.transposed = random.one_in(4);
  placement.step = random.one_in(4) ? 2 : 1;
  placement.padding = random.pick({0, 3});
  placement.row_sense = random.one_in(4) ? -1 : 1;
  placement.col_sense = random.one_in(6) ? -1 : 1;
  placement.at_start = random.one_in(2);
  placement.gap = random.pick({0, 0, 1});
  return placement;
}

TEST(Epilogue, EveryElementIsRight) {
  Random random(1);
  for (int trial = 0; trial < 1500; ++trial) {
    Spec spec;
    spec.seed = trial;
    spec.m = random.pick({1, 1, 3, 16, 37, 130});
    spec.n = random.pick({1, 15, 16, 48, 70, 300});
    spec.k = spec.m * spec.n < 100 ? random.pick({0, 64, 4096}) : random.pick({0, 32, 64});
    spec.weight.format = random.pick({Format::kInt8, Format::kInt4, Format::kQ4_0});
    spec.packed = !random.one_in(4);
    spec.mxfp4_x = random.one_in(8);
    spec.x_dtype = kFloats[random.between(0, 2)];
    spec.y_dtype = kFloats[random.between(0, 2)];
    spec.y_placement = any_placement(random);
    spec.bias.extent = random.pick({Extent::kAbsent, Extent::kRow});
    spec.precision = random.pick({Precision::kAuto, Precision::kExact});
    spec.threads = 2;
    Call call(spec);

    Placement placement = any_placement(random);
    if (random.one_in(6)) placement.row_sense = 0;
    if (random.one_in(6)) placement.col_sense = 0;
    Tensor absent;
    Tensor apart(kFloats[random.between(0, 2)], spec.m, spec.n, placement);
    Tensor& residual = *random.pick({&absent, &apart, &call.y});
    residual.generate(
        [&](int64_t, int64_t) { return static_cast<double>(random.between(-999, 999)) / 256; });
    ASSERT_EQ(error_of(call, static_cast<Activation>(trial % 7), residual), "")
        << "activation " << trial % 7 << ", " << to_string(spec);
  }
}

// With K = 0 the sums are the bias, so the activation alone is under test.
TEST(Epilogue, EachActivationIsRightOverItsRangeAndKeepsNan) {
  Spec spec;
  spec.n = 4001;
  spec.k = 0;
  spec.y_dtype = DType::kFloat32;
  spec.bias.extent = Extent::kRow;
  Call call(spec);
  for (int i = 0; i < 7; ++i) {
    call.bias.generate(
        [](int64_t, int64_t col) { return std::sinh(static_cast<double>(col - 2000) / 200); });
    EXPECT_EQ(error_of(call, static_cast<Activation>(i), {}), "") << i;
    call.bias.set(0, 5, kNan);
    multiply(call, {static_cast<Activation>(i), {}});
    EXPECT_TRUE(std::isnan(call.y.get(0, 5))) << i;
  }
}

TEST(Epilogue, BadInputIsRefusedBeforeYIsWritten) {
  Spec spec;
  spec.m = spec.n = spec.k = 4;
  Call call(spec);
  const auto refusal = [&](const Epilogue& epilogue) -> std::string {
    try {
      multiply(call, epilogue);
    } catch (const std::invalid_argument& error) {
      EXPECT_TRUE(call.y.is_poisoned());
      return error.what();
    }
    return "";
  };
  const auto expect = [&](const char* part, const Epilogue& epilogue) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, part, refusal(epilogue));
  };
  const float values[16] = {};
  expect("activation is 7", {static_cast<Activation>(7), {}});
  expect("activation is -1", {static_cast<Activation>(-1), {}});
  expect("residual has shape [1, 4]", {{}, {values, DType::kFloat32, 1, 4}});
  expect("residual has dtype", {{}, {values, DType::kInt32, 4, 4}});
  expect("residual", {{}, {nullptr, DType::kFloat32, 4, 4}});
  expect("y overlaps residual", {{}, {call.y.data(), call.y.dtype(), 4, 4, 1, 4}});
  call.y = Tensor(DType::kFloat32, 4, 3);
  expect("y has shape [4, 3]", {Activation::kRelu, {}});
}

}  // namespace
}  // namespace woq::test
