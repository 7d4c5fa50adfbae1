#include "suite.h"

#include <woq/quantize.h>

namespace woq::test {

std::vector<Plan> IsaTest::plans_of(const Runner& runner) {
  std::vector<Plan> plans{runner.default_plan()};
  for (const Engine* engine : engines_of(GetParam())) {
    const std::optional<Plan> plan = runner.plan_for(*engine);
    if (plan && engine != plans[0].numerics.engine) plans.push_back(*plan);
  }
  return plans;
}

void IsaTest::expect_each(Call& call, const std::function<std::string()>& check) {
  Runner runner(call, machine());
  for (const Plan& plan : plans_of(runner)) {
    runner.run(plan);
    ASSERT_EQ(check(), "") << to_string(call.spec) << "\n  plan: " << to_string(plan);
  }
}

void IsaTest::expect_right(Call& call) {
  Runner runner(call, machine());
  std::optional<Reference> references[3];
  for (const Plan& plan : plans_of(runner)) {
    const Folds folds = folds_of(*plan.numerics.engine);
    std::optional<Reference>& reference = references[static_cast<int>(folds)];
    if (!reference) reference.emplace(call, folds);
    runner.run(plan);
    ASSERT_EQ(find_error(call.y, *reference), "")
        << to_string(call.spec) << "\n  plan: " << to_string(plan);
  }
}

void IsaTest::expect_exactly(Call& call, const std::function<double(int64_t, int64_t)>& value) {
  std::vector<double> values;
  for (int64_t m = 0; m < call.spec.m; ++m) {
    for (int64_t n = 0; n < call.spec.n; ++n) values.push_back(value(m, n));
  }
  expect_each(call, [&] { return find_error(call.y, values, std::vector<double>(values.size())); });
}

void IsaTest::expect_same_bits(const Spec& a, const Spec& b) {
  Call first(a);
  Call second(b);
  Runner first_runner(first, machine());
  Runner second_runner(second, machine());
  first_runner.run(first_runner.default_plan());
  second_runner.run(second_runner.default_plan());
  EXPECT_EQ(find_error(second.y, Reference(second)), "") << to_string(b);
  EXPECT_TRUE(first.y.bits() == second.y.bits()) << to_string(b);
}

Spec shaped(int64_t m, int64_t n, int64_t k) {
  Spec spec;
  spec.m = m;
  spec.n = n;
  spec.k = k;
  return spec;
}

std::vector<Spec> variants_of(const Spec& spec) {
  std::vector<Spec> variants;
  for (const Format format : kLayout1Formats) {
    for (const bool packed : {true, false}) {
      for (const Precision precision : {Precision::kAuto, Precision::kExact}) {
        Spec& variant = variants.emplace_back(spec);
        variant.weight.format = format;
        variant.packed = packed;
        variant.precision = precision;
        if (format == Format::kMxfp4) variant.weight.group_size = 32;
        if (format == Format::kMxfp4 || format == Format::kNf4) variant.weight.zeros = {};
      }
    }
  }
  return variants;
}

Weight quantized(const Tensor& values, Format format, bool symmetric) {
  QuantizeOptions options;
  options.group_size = facts_of(format).group_size != 0 ? 0 : 32;
  options.symmetric = symmetric;
  const QuantizedWeight shape = describe_quantized(values.view(), format, options);
  Weight weight;
  weight.format = format;
  weight.group_size = shape.group_size;
  weight.in_features = shape.in_features;
  weight.codes = Tensor::like(shape.codes);
  weight.scales = Tensor::like(shape.scales);
  weight.zeros = Tensor::like(shape.zeros);
  WeightBuffers out;
  out.codes = weight.codes.view();
  out.scales = weight.scales.view();
  out.zeros = weight.zeros.view();
  quantize(values.view(), format, out, options);
  return weight;
}

void fill_with_ones(Weight& weight) {
  constexpr int kBytes[] = {1, 0x99, 0x22, 0xFF};
  weight.codes.fill(kBytes[static_cast<int>(weight.format)]);
  weight.scales.fill(weight.format == Format::kMxfp4 ? 127 : 1);
}

}  // namespace woq::test
