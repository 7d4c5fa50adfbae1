// Other code on our threads uses the tiles as ATen does: it loads its configuration once, and then
// trusts it to be there. Neither its results nor ours may change.
#include <omp.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "support/reference.h"
#include "support/runner.h"

namespace woq::test {
namespace {

using Config = std::array<uint8_t, 64>;

constexpr int kThreads = 2;

void expect(bool condition, const char* what) {
  std::printf("%s %s\n", condition ? "ok    " : "FAILED", what);
  static_cast<void>(std::fflush(stdout));
  if (!condition) std::_Exit(1);
}

Config current_config() {
  Config config{};
  asm volatile("sttilecfg (%0)" : : "r"(config.data()) : "memory");
  return config;
}

// Three tiles of one word a row, which the library never uses. Each thread has its own rows.
Config foreign_config() {
  Config config{1};
  config[16] = config[18] = config[20] = 4;
  config[48] = config[49] = 2 + omp_get_thread_num();
  config[50] = 1;
  return config;
}

// Under any other configuration, this would read and write other rows.
bool foreign_multiply_is_right() {
  std::array<int32_t, 256> a{};
  std::array<int32_t, 256> c{};
  a.fill(0x01010101);
  asm volatile(
      "tilezero %%tmm0; tileloadd (%0,%2,1), %%tmm1; tileloadd (%0,%2,1), %%tmm2;"
      "tdpbssd %%tmm2, %%tmm1, %%tmm0; tilestored %%tmm0, (%1,%2,1)"
      :
      : "r"(a.data()), "r"(c.data()), "r"(int64_t{4})
      : "memory");
  std::array<int32_t, 256> expected{};
  for (int row = 0; row < 2 + omp_get_thread_num(); ++row) expected[row] = 4;
  return c == expected;
}

template <typename Check>
bool on_every_thread(Check check) {
  int passed = 0;
#pragma omp parallel num_threads(kThreads) reduction(+ : passed)
  passed += check() ? 1 : 0;
  return passed == kThreads;
}

void check_engine(const Engine& engine) {
  std::printf("%s\n", label(engine).c_str());
  Spec spec;
  spec.m = 20;
  spec.n = 70;
  spec.k = 200;
  spec.weight.group_size = 32;
  spec.precision = Precision::kInt8;  // which permits every engine
  Call call(spec);
  Runner runner(call, machine_up_to(Isa::kAmx));
  Plan plan = runner.plan_for(engine).value();  // NOLINT(bugprone-unchecked-optional-access)
  plan.nc = engine.nr;
  plan.threads = kThreads;

  runner.run(plan);
  expect(find_error(call.y, Reference(call)).empty(), "the result is right");
  expect(on_every_thread([] { return current_config() == Config{}; }), "the tiles are released");
  const std::vector<uint64_t> alone = call.y.bits();

  expect(on_every_thread([] {
           const Config config = foreign_config();
           asm volatile("ldtilecfg (%0)" : : "r"(config.data()) : "memory");
           return foreign_multiply_is_right();
         }),
         "the other code works");
  runner.run(plan);
  expect(call.y.bits() == alone, "the other code's tiles do not change the result");
  expect(on_every_thread([] { return current_config() == foreign_config(); }),
         "its configuration is restored");
  expect(on_every_thread(foreign_multiply_is_right), "it still works");
#pragma omp parallel num_threads(kThreads)
  asm volatile("tilerelease");
}

}  // namespace
}  // namespace woq::test

int main() {  // NOLINT(bugprone-exception-escape)
  using woq::Isa;
  woq::test::expect(woq::test::usable_isas().back() == Isa::kAmx, "AMX is usable");
  for (const woq::Engine* engine : woq::test::engines_of(Isa::kAmx))
    woq::test::check_engine(*engine);
}
