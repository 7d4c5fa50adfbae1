// The library in a process that forks, has threads of its own, or is short of CPUs or memory.
#include <omp.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <new>
#include <thread>

#include "base/parallel.h"
#include "plan/planner.h"
#include "runtime/outer_loops.h"
#include "suite.h"

namespace woq::test {
namespace {

class Processes : public IsaTest {
 protected:
  static Spec spec() { return shaped(6, 70, 1100); }

  static Plan on_threads(const Runner& runner, int threads) {
    Plan plan = runner.default_plan();
    plan.threads = threads;
    plan.split_k = true;
    return plan;
  }
};
WOQ_FOR_EACH_ISA(Processes);

// A region inside another is granted one thread.
TEST_P(Processes, AllOfYIsWrittenWhenOpenMpGrantsFewerThreads) {
  ASSERT_EQ(omp_get_max_active_levels(), 1);
  Call call(spec());
  Runner runner(call, machine());
  std::thread([&] {
    run_team(2, 2, [&](Teammate self) {
      if (self.index == 0) runner.run(on_threads(runner, 8));
    });
  }).join();
  EXPECT_EQ(find_error(call.y, Reference(call)), "");
}

TEST_P(Processes, ConcurrentCallersOfOneWeightGetTheSerialBits) {
  Call call(shaped(5, 17, 70));
  const PackedWeight packed = pack(call.weight.view());
  const WeightView weight(packed);
  const Machine described = machine();
  const auto bits_on = [&](int threads) {
    const Tensor y(call.spec.y_dtype, call.spec.m, call.spec.n);
    LinearJob linear(call.x.view(), weight, y.view(), {});
    Plan plan = make_plan(problem_of(linear.job), described);
    plan.threads = threads;
    linear.job.machine = &described;
    linear.job.plan = &plan;
    run(linear.job);
    return y.bits();
  };
  const std::vector<uint64_t> serial = bits_on(1);
  std::atomic<int> right{0};
  std::vector<std::thread> callers(8);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int i = 0; i < 1000; ++i) right += bits_on(i % 200 == 0 ? 2 : 1) == serial ? 1 : 0;
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(right, 8000);
}

TEST_P(Processes, AForkedChildGetsTheSameBitsAndDoesNotHang) {
  Call call(spec());
  Runner runner(call, machine());
  const Plan plan = on_threads(runner, 4);
  runner.run(plan);
  const std::vector<uint64_t> expected = call.y.bits();
  const auto child = [&] {
    alarm(60);
    runner.run(plan);
    pack(call.weight.view(), 4);
    _exit(call.y.bits() == expected ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

TEST_P(Processes, EightThreadsOnOneCpuAreRight) {
  Call call(spec());
  Runner runner(call, machine());
  // A new thread starts a new team, which takes over its mask.
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    runner.run(on_threads(runner, 8));
  }).join();
  EXPECT_EQ(find_error(call.y, Reference(call)), "");
}

TEST_P(Processes, AnyCacheSizesGiveAPlanThatIsRight) {
  for (const int64_t size : {int64_t{0}, int64_t{1}, int64_t{1} << 30}) {
    Machine described = machine();
    described.l1_bytes = described.l2_bytes = size;
    Call call(shaped(40, 70, 300));
    Runner runner(call, described);
    runner.run(runner.default_plan());
    EXPECT_EQ(find_error(call.y, Reference(call)), "") << size;
  }
}

// Scratch belongs to the calling thread, so a new thread starts with none.
TEST_P(Processes, ScratchDoesNotGrowWhileMKeepsChanging) {
  const Machine described = machine();
  std::thread([&] {
    const auto held_after = [&](int64_t m) {
      Call call(shaped(m, 16, 64));
      Runner runner(call, described);
      runner.run(runner.default_plan());
      return scratch_bytes_held();
    };
    size_t held = 0;
    for (int64_t m = 1; m <= 64; ++m) held = held_after(m);
    ASSERT_GT(held, 0U);
    Random random(1);
    for (int i = 0; i < 300; ++i) ASSERT_EQ(held_after(random.between(1, 64)), held);
  }).join();
}

TEST(LargeShapes, ScratchIsBoundedHoweverManyRowsThereAre) {
  const auto held_after = [](int64_t m) {
    Call call(shaped(1, 1, 4096));
    const Tensor y(DType::kBFloat16, m, 1);
    size_t held = 0;
    std::thread([&] {
      woq_linear({call.x.data(), call.x.dtype(), m, 4096, 0, 1}, call.weight.view(), y.view(),
                 call.options());
      held = scratch_bytes_held();
    }).join();
    return held;
  };
  EXPECT_LT(held_after(20000), held_after(2000) * 2);
}

// OpenMP ends a process that cannot start a thread.
TEST(Memory, AnAbsurdCountOfThreadsStartsNoMoreThanThereAreCpus) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // after a plain fork, none would be started
  Call call(shaped(1, 5000, 64));
  const auto child = [&] {
    Options options = call.options();
    options.threads = 1 << 30;
    woq_linear(call.x.view(), pack(call.weight.view(), options.threads), call.y.view(), options);
    const std::filesystem::directory_iterator threads("/proc/self/task");
    _exit(std::distance(threads, {}) <= std::max(omp_get_num_procs(), omp_get_max_threads()) ? 0
                                                                                             : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

// Every row and column is the same byte, so the weight is huge only once it is packed.
TEST(Memory, AFailedAllocationIsAnExceptionThatGivesTheSize) {
  const int8_t code = 1;
  const float scale = 1;
  QuantizedWeight weight;
  weight.codes = {&code, DType::kInt8, kMaxFeatures, kMaxFeatures, 0, 0};
  weight.scales = {&scale, DType::kFloat32, 1, 1};
  try {
    pack(weight);
    ADD_FAILURE() << "256 TiB were allocated";
  } catch (const std::bad_alloc& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, std::to_string(packed_size(weight)), error.what());
  }
}

TEST(Memory, ScratchThatCannotBeHadIsAnExceptionAndYIsUntouched) {
  Call call(shaped(1, 16, 16));
  QuantizedWeight weight = call.weight.view();
  weight.codes = {weight.codes.data, DType::kInt8, 16, kMaxFeatures, 0, 0};
  weight.in_features = -1;
  const auto child = [&] {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * sysconf(_SC_PAGESIZE) + (8 << 20), RLIM_INFINITY};
    setrlimit(RLIMIT_AS, &limit);
    try {
      woq_linear({call.x.data(), call.x.dtype(), 1, kMaxFeatures, 0, 0}, weight, call.y.view());
    } catch (const std::bad_alloc&) {
      _exit(call.y.is_poisoned() ? 0 : 1);
    }
    _exit(2);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace woq::test
