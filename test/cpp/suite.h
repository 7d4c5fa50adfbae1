// What the GoogleTest suites share: a fixture for each usable ISA, and ways to run one call.
#ifndef WOQ_TEST_SUITE_H_
#define WOQ_TEST_SUITE_H_

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "support/reference.h"
#include "support/runner.h"

namespace woq::test {

class IsaTest : public testing::TestWithParam<Isa> {
 protected:
  static Machine machine() { return machine_up_to(GetParam()); }

  // The planner's choice, and each other engine of this ISA that can serve the call.
  static std::vector<Plan> plans_of(const Runner& runner);

  // Each runs the call under all those plans. `check` returns what is wrong with y, or "".
  static void expect_each(Call& call, const std::function<std::string()>& check);
  static void expect_right(Call& call);
  // y[m, n] is value(m, n), rounded once.
  static void expect_exactly(Call& call, const std::function<double(int64_t, int64_t)>& value);
  static void expect_same_bits(const Spec& a, const Spec& b);
};

#define WOQ_FOR_EACH_ISA(Suite)                                       \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(usable_isas()), \
                           [](const auto& info) { return name_of(info.param); })

Spec shaped(int64_t m, int64_t n, int64_t k);

// `spec` in each format, packed and in place, with `auto` and `exact`.
std::vector<Spec> variants_of(const Spec& spec);

// In groups of 32, unless the format has its own.
Weight quantized(const Tensor& values, Format format, bool symmetric = true);

// Gives a weight without zeros or offsets the value 1 everywhere, with scales of 1.
void fill_with_ones(Weight& weight);

}  // namespace woq::test

#endif  // WOQ_TEST_SUITE_H_
