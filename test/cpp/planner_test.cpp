// The schedule and the plans, on described machines.
#include "plan/planner.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <set>
#include <sstream>

#include "host/host.h"
#include "plan/explain.h"
#include "plan/schedule.h"
#include "plan/simulation.h"
#include "reduce_unroll.h"
#include "runtime/plan_cache.h"
#include "suite.h"

namespace woq::test {
namespace {

Machine described(int cpus, int domains = 1, int nodes = 1) {
  Machine machine;
  machine.isas |= bit_of(Isa::kAvx2);
  machine.cpus = cpus;
  machine.domains = domains;
  machine.nodes = nodes;
  return machine;
}

Problem problem(int64_t m, int64_t n, int64_t k, int threads) {
  Problem problem;
  problem.m = m;
  problem.n = n;
  problem.depth = k;
  problem.x_dtype = problem.y_dtype = DType::kBFloat16;
  problem.threads = threads;
  return problem;
}

TEST(Plans, BatchInvariancePinsTheEngineThatMWouldChange) {
  Machine xeon = described(4);
  xeon.isas = isas_up_to(Isa::kAmx);
  const auto engine = [&](int64_t m, bool invariant) {
    Problem asked = problem(m, 4096, 4096, 4);
    asked.batch_invariant = invariant;
    return make_plan(asked, xeon).numerics.engine;
  };
  ASSERT_NE(engine(1, false), engine(512, false));
  for (const int64_t m : {1, 4, 5, 33}) EXPECT_EQ(engine(m, true), engine(512, true)) << m;
}

TEST(Plans, TheDequantizedTileLeavesHalfOfL1ToX) {
  for (const int64_t l1_kib : {16, 32, 48}) {
    for (const Precision precision : {Precision::kAuto, Precision::kExact}) {
      Machine machine = described(1);
      machine.l1_bytes = l1_kib << 10;
      Problem asked = problem(64, 4096, 14336, 1);
      asked.precision = precision;
      const Plan plan = make_plan(asked, machine);
      const Engine& engine = *plan.numerics.engine;
      EXPECT_LE(2 * plan.kc * engine.nr * engine.value_bytes, machine.l1_bytes) << l1_kib;
    }
  }
}

TEST(Remap, IsABijectionForEveryTileCount) {
  for (int64_t tiles = 1; tiles <= 300; ++tiles) {
    for (const int domains : {1, 2, 3, 8, 12}) {
      for (const int64_t chunk : {0, 1, 2, 7, 32, 1 << 30}) {
        std::vector<int> hits(tiles);
        for (int64_t p = 0; p < tiles; ++p) ++hits.at(remap(p, tiles, domains, chunk));
        ASSERT_EQ(std::count(hits.begin(), hits.end(), 1), tiles) << domains << ' ' << chunk;
      }
    }
  }
}

TEST(Remap, DealsChunksInTurnAndThenTheRestEvenly) {
  std::vector<int64_t> tiles(11);
  for (int p = 0; p < 11; ++p) tiles[p] = remap(p, 11, 2, 2);
  EXPECT_EQ(tiles, (std::vector<int64_t>{0, 1, 4, 5, 8, /**/ 2, 3, 6, 7, 9, 10}));
}

TEST(Schedule, HoldsEachSegmentOfEachTileOnce) {
  Random random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    Plan plan;
    const int segments = plan.numerics.segments = static_cast<int>(random.between(1, kMaxSegments));
    plan.threads = static_cast<int>(random.between(1, 130));
    plan.split_k = !random.one_in(4);
    plan.split_every_tile = random.one_in(8);
    plan.domain_chunk = random.pick({0, 1, 5});
    const int64_t tiles = random.between(0, 400);
    const int64_t sum_bytes = random.pick({64, 1 << 18});
    const Machine machine = described(128, random.pick({1, 2, 12}), random.pick({1, 2}));
    const Schedule schedule(plan, machine, tiles, sum_bytes);
    std::vector<int> hits(tiles * segments);
    for (int worker = 0; worker < plan.threads; ++worker) {
      const Span whole = schedule.whole_tasks(worker);
      for (int64_t task = whole.begin; task < whole.end; ++task) {
        for (int s = 0; s < segments; ++s) ++hits.at(schedule.tile_of(task) * segments + s);
      }
      const Span split = schedule.split_tasks(worker);
      for (int64_t task = split.begin; task < split.end; ++task) {
        const Schedule::Piece piece = schedule.piece_of(task);
        ASSERT_LT(piece.slot, schedule.split_tiles());
        ++hits.at(piece.tile * segments + piece.segment);
      }
    }
    ASSERT_EQ(std::count(hits.begin(), hits.end(), 1), tiles * segments) << trial;
    if (!plan.split_every_tile) {
      ASSERT_LE(schedule.split_tiles() * segments * sum_bytes, kSplitWorkspaceBytes);
    }
  }
}

TEST(Schedule, ThievesTryTheirDomainThenTheirNodeThenAll) {
  for (const int threads : {1, 2, 5, 12, 13, 96}) {
    Plan plan;
    plan.threads = threads;
    const Schedule schedule(plan, described(96, 12, 2), 100, 64);
    for (int worker = 0; worker < threads; ++worker) {
      const int home = schedule.domain_of(worker);
      std::set<int> workers;
      std::vector<int> distances;
      schedule.visit_nearest_first(worker, [&](int other) {
        const int domain = schedule.domain_of(other);
        workers.insert(other);
        distances.push_back((other != worker ? 1 : 0) + (domain != home ? 1 : 0) +
                            (schedule.node_of(domain) != schedule.node_of(home) ? 1 : 0));
      });
      ASSERT_EQ(distances.size(), threads);
      ASSERT_EQ(workers.size(), threads);
      ASSERT_EQ(*workers.rbegin(), threads - 1);
      ASSERT_TRUE(std::is_sorted(distances.begin(), distances.end()));
    }
  }
}

TEST(Planner, SplitsKOnlyWhenTilesAreFew) {
  const Plan skinny = make_plan(problem(16, 16, 16384, 8), described(8));
  EXPECT_TRUE(skinny.split_k);
  EXPECT_EQ(skinny.threads, 8);
  EXPECT_FALSE(make_plan(problem(256, 16384, 16384, 2), described(2)).split_k);
  EXPECT_FALSE(make_plan(problem(16, 16, 16384, 1), described(8)).split_k);
}

TEST(Planner, WakesOnlyThreadsThatPay) {
  EXPECT_EQ(make_plan(problem(1, 64, 64, 112), described(112)).threads, 1);
  EXPECT_EQ(make_plan(problem(1, 192, 576, 2), described(2)).threads, 2);
  EXPECT_LE(make_plan(problem(1, 576, 576, 112), described(112)).threads, 18);
  EXPECT_GE(make_plan(problem(64, 14336, 4096, 112), described(112)).threads, 100);
  EXPECT_EQ(make_plan(problem(64, 14336, 4096, 8), described(1)).threads, 1);
}

TEST(Planner, WakesSmtSiblingsOnlyForLargeProblems) {
  Machine machine = described(32);
  machine.smt_siblings = 16;
  EXPECT_LE(make_plan(problem(1, 1536, 576, 32), machine).threads, 16);
  EXPECT_GT(make_plan(problem(64, 4096, 4096, 32), machine).threads, 16);
}

TEST(Planner, RememberedPlansAreThoseOfTheirOwnProblems) {
  Random random(2);
  for (int trial = 0; trial < 3000; ++trial) {
    Problem asked = problem(random.pick({1, 16}), 16 * random.between(1, 20),
                            random.pick({64, 16384}), random.pick({1, 2}));
    asked.precision = random.pick({Precision::kAuto, Precision::kExact});
    asked.format = random.pick({Format::kInt8, Format::kNf4});
    ASSERT_EQ(to_string(host_plan(asked)), to_string(make_plan(asked, host_machine())));
  }
}

TEST(Planner, ExplainsEveryItemWithAReason) {
  const Machine machine = described(96, 12);
  for (const Problem& asked :
       {problem(16, 48, 16384, 96), problem(1, 64, 64, 96), problem(0, 64, 64, 2),
        problem(4, 0, 0, 2), problem(512, 64, 0, 2)}) {
    std::istringstream text(explain_plan(asked, machine, make_plan(asked, machine)));
    for (const std::string item : {"engine", "tile", "blocking", "buffer", "loop order", "K splits",
                                   "unroll", "threads", "domains", "weight", "source"}) {
      std::string choice;
      std::string reason;
      std::getline(std::getline(text, choice), reason);
      EXPECT_EQ(choice.rfind(item + ": ", 0), 0) << choice;
      EXPECT_EQ(reason.find_first_not_of(' '), 2) << reason;
    }
  }
}

TEST(Simulation, SeesAHalfEmptyWaveAndThatSplitKFillsIt) {
  const Problem asked = problem(1, 3 * 64, 16384, 2);
  Plan plan = make_plan(asked, described(2));
  plan.nc = 64;
  plan.split_k = false;
  EXPECT_NEAR(simulate(asked, described(2), plan).balance, 0.75, 1e-9);
  plan.split_k = true;
  EXPECT_GT(simulate(asked, described(2), plan).balance, 0.97);
}

TEST(Simulation, SlowCoresShedWork) {
  Machine machine = described(16);
  machine.slow_cpus = 8;
  const Problem asked = problem(16, 14336, 4096, 16);
  // Even shares would leave the fast half idle for half of the time: a balance of 75%.
  EXPECT_GT(simulate(asked, machine, make_plan(asked, machine)).balance, 0.9);
}

class Threads : public IsaTest {};
WOQ_FOR_EACH_ISA(Threads);

TEST_P(Threads, DomainsAndSplitsLeaveTheBitsAlone) {
  Machine big = machine();
  big.domains = 6;
  big.nodes = 2;
  for (const int64_t m : {1, 19}) {
    Call call(shaped(m, 150, 3100));
    Runner runner(call, big);
    Plan plan = runner.default_plan();
    runner.run(plan);
    ASSERT_EQ(find_error(call.y, Reference(call)), "");
    const std::vector<uint64_t> serial = call.y.bits();
    plan.nc = 32;
    plan.mc = 6;
    plan.m_chunk = 12;
    for (const int threads : {1, 2, 3, 7, 64}) {
      for (const int way : {0, 1, 2}) {
        plan.threads = threads;
        plan.split_k = way == 1;
        plan.split_every_tile = way == 2;
        plan.domain_chunk = threads % 3;
        runner.run(plan);
        ASSERT_EQ(call.y.bits(), serial) << to_string(plan) << ' ' << way;
      }
    }
  }
}

TEST_P(Threads, LayersOfOneJobAreSharedAmongNodes) {
  Call call(shaped(9, 100, 2100));
  Runner runner(call, machine());
  Plan plan = runner.default_plan();
  runner.run(plan);

  // Each of three layers multiplies three rows, as experts do.
  const PackedWeight packed = pack(call.weight.view());
  const WeightView weight(packed);
  std::vector<uint16_t> y(9 * 100, 0xFFFF);
  Layer layers[3];
  for (int64_t i = 0; i < 3; ++i) {
    layers[i].weights[0] = &weight;
    layers[i].y = {&y[i * 300], DType::kBFloat16, 3, 100};
    layers[i].row_begin = 3 * i;
    layers[i].row_end = 3 * i + 3;
  }
  Machine big = machine();
  big.domains = big.nodes = 4;
  plan.nc = 16;
  plan.threads = 5;
  plan.split_k = true;
  Job job;
  job.x = call.x.view();
  job.layers = layers;
  job.layer_count = 3;
  job.y_dtype = DType::kBFloat16;
  job.machine = &big;
  job.plan = &plan;
  run(job);
  EXPECT_EQ(std::memcmp(y.data(), call.y.data(), 2 * y.size()), 0);
}

TEST_P(Threads, SiblingsOfDifferentFormatsGiveTheBitsOfEachAlone) {
  constexpr Format kSiblings[] = {Format::kQ4_K, Format::kQ4_K, Format::kQ6_K,
                                  Format::kQ8_0, Format::kFp8,  Format::kQ5_K};
  const Machine host = machine();
  for (const int64_t m : {1, 40}) {
    std::deque<Call> calls;
    std::deque<WeightView> weights;
    std::vector<Layer> layers;
    std::vector<std::vector<uint64_t>> expected;
    for (const Format format : kSiblings) {
      Spec spec = shaped(m, 40 + 24 * static_cast<int64_t>(calls.size()), 1280);
      spec.weight.format = format;
      spec.packed = false;
      Call& call = calls.emplace_back(spec);
      call.x.generate([&](int64_t row, int64_t k) { return calls[0].x.get(row, k); });
      Runner runner(call, host);
      runner.run(runner.default_plan());
      expected.push_back(call.y.bits());
      call.y.poison();
      layers.emplace_back().weights[0] = &weights.emplace_back(call.weight.view());
      layers.back().y = call.y.view();
    }
    Job job;
    job.x = calls[0].x.view();
    job.layers = layers.data();
    job.layer_count = static_cast<int>(layers.size());
    job.y_dtype = DType::kBFloat16;
    job.machine = &host;
    job.threads = 3;
    run(job);
    for (size_t i = 0; i < calls.size(); ++i) EXPECT_TRUE(calls[i].y.bits() == expected[i]) << i;
  }
}

TEST(Targets, AKnownCpuGetsItsRowAndAnyOtherTheDefault) {
  EXPECT_STREQ(target_of_cpu("AuthenticAMD", 0x19, 0x01, false).name, "zen3");
  EXPECT_STREQ(target_of_cpu("AuthenticAMD", 0x19, 0x11, true).name, "zen4");
  EXPECT_STREQ(target_of_cpu("AuthenticAMD", 0x1A, 0x02, true).name, "zen5");
  EXPECT_STREQ(target_of_cpu("GenuineIntel", 6, 85, true).name, "skylake");
  EXPECT_STREQ(target_of_cpu("GenuineIntel", 6, 106, true).name, "ice-lake");
  EXPECT_STREQ(target_of_cpu("GenuineIntel", 6, 143, true).name, "sapphire-rapids");
  EXPECT_STREQ(target_of_cpu("GenuineIntel", 6, 1, true).name, "default");
  EXPECT_STREQ(target_of_cpu("HygonGenuine", 0x18, 0, false).name, "default");
  EXPECT_THROW(target_named("target", "zen"), std::invalid_argument);
}

TEST(Targets, ALaterCpuGetsItsNearestRelativesRow) {
  for (const int model : {0xC6, 0xBD, 0xCC, 0xAF}) {  // Arrow, Lunar, Panther Lake; Sierra Forest
    EXPECT_STREQ(target_of_cpu("GenuineIntel", 6, model, false).name, "alder-lake") << model;
  }
  EXPECT_STREQ(target_of_cpu("GenuineIntel", 19, 1, true).name, "granite-rapids");
  EXPECT_STREQ(target_of_cpu("AuthenticAMD", 0x1A, 0x50, true).name, "zen5");
}

TEST(Targets, OnlyTheCpuThatWasMeasuredSaysSo) {
  EXPECT_TRUE(target_of_cpu("AuthenticAMD", 0x19, 0x01, false).measured);
  EXPECT_TRUE(target_of_cpu("AuthenticAMD", 0x19, 0x11, true).measured);
  EXPECT_TRUE(target_of_cpu("AuthenticAMD", 0x1A, 0x02, true).measured);
  EXPECT_TRUE(target_of_cpu("GenuineIntel", 6, 0x55, true, 4).measured);
  EXPECT_TRUE(target_of_cpu("GenuineIntel", 6, 0x6A, true).measured);
  EXPECT_FALSE(target_of_cpu("AuthenticAMD", 0x1A, 0x50, true).measured);   // Zen 6
  EXPECT_FALSE(target_of_cpu("AuthenticAMD", 0x1A, 0x02, false).measured);  // held to AVX2
  EXPECT_FALSE(target_of_cpu("GenuineIntel", 6, 0x55, true, 7).measured);   // Cascade Lake
  EXPECT_FALSE(target_of_cpu("GenuineIntel", 6, 0x8C, true).measured);      // Tiger Lake
  EXPECT_FALSE(target_of_cpu("GenuineIntel", 6, 0x8F, true).measured);      // Sapphire Rapids
}

TEST(Targets, TheRowDecidesWhereAFoldTakesOver) {
  Machine machine = described(1);
  machine.isas = isas_up_to(Isa::kAvx512);
  for (const char* name : {"skylake", "zen4", "zen5"}) {
    machine.target = target_named("target", name);
    const FoldRows& fold = machine.target.word_fold;
    for (const int group_size : {16, 32}) {
      Problem asked =
          problem(group_size == 16 ? fold.groups_of_16 : fold.short_groups, 4096, 4096, 1);
      asked.format = Format::kInt4;
      asked.group_size = group_size;
      EXPECT_TRUE(make_plan(asked, machine).numerics.engine->folds()) << name;
      --asked.m;
      EXPECT_FALSE(make_plan(asked, machine).numerics.engine->folds()) << name;
    }
  }
}

TEST(Targets, WinogradsInnerProductServesOnlyCoresWithSpareAdders) {
  Machine machine = described(1);
  machine.isas = isas_up_to(Isa::kAvx512Bf16);
  const auto engine = [&](const char* target, int64_t m, int group_size) {
    machine.target = target_named("target", target);
    Problem asked = problem(m, 4096, 4096, 1);
    asked.group_size = group_size;
    return name_of(*make_plan(asked, machine).numerics.engine);
  };
  EXPECT_EQ(engine("zen5", 25, 32), "avx512_vnni winograd_int16");
  EXPECT_EQ(engine("zen5", 47, 0), "avx512_vnni int16");
  EXPECT_EQ(engine("zen5", 48, 0), "avx512_vnni winograd_int16");
  EXPECT_EQ(engine("zen4", 512, 128), "avx512_vnni winograd_int16");
  EXPECT_EQ(engine("ice-lake", 512, 32), "avx512_vnni folded_int16");
  EXPECT_EQ(engine("ice-lake", 512, 0), "avx512_vnni int16");
}

TEST(Targets, OneBusyExpertDoesNotMakeTheOthersPayForAFold) {
  Machine machine = described(1);
  machine.isas = isas_up_to(Isa::kAvx512Vnni);
  machine.target = target_named("target", "zen5");
  Problem asked = problem(100, 4096, 4096, 1);
  asked.group_size = 32;
  EXPECT_TRUE(make_plan(asked, machine).numerics.engine->folds());
  asked.mean_shortfall = 92;
  EXPECT_FALSE(make_plan(asked, machine).numerics.engine->folds());
}

TEST(Targets, OffsetsStayInRegistersUntilTheirArithmeticFolds) {
  Machine machine = described(1);
  machine.isas = isas_up_to(Isa::kAvx512Vnni);
  machine.target = target_named("target", "ice-lake");
  for (const Precision precision : {Precision::kAuto, Precision::kInt8}) {
    const Target& target = machine.target;
    const FoldRows& fold = precision == Precision::kInt8 ? target.byte_fold : target.word_fold;
    Problem asked = problem(fold.asymmetric, 4096, 4096, 1);
    asked.format = Format::kInt4;
    asked.group_size = 32;
    asked.has_offsets = true;
    asked.precision = precision;
    EXPECT_TRUE(make_plan(asked, machine).numerics.engine->folds());
    --asked.m;
    const Plan plan = make_plan(asked, machine);
    EXPECT_FALSE(plan.numerics.engine->folds());
    EXPECT_GE(plan.fused_rows, asked.m);
  }
}

TEST(Reduction, PrefersAnUnrollThatDividesTheExtent) {
  std::vector<int> unrolls;
  for (int extent = 1; extent <= 16; ++extent) unrolls.push_back(kernel::reduction_unroll(extent));
  EXPECT_EQ(unrolls, (std::vector<int>{1, 2, 3, 4, 5, 6, 7, 8, 3, 5, 6, 6, 7, 7, 5, 8}));
  for (int extent = 17; extent < 300; ++extent) {
    EXPECT_LE(kernel::reduction_unroll(extent), kernel::kMaxUnroll);
  }
}

class OuterReduction : public IsaTest {};
WOQ_FOR_EACH_ISA(OuterReduction);

TEST_P(OuterReduction, AddsInOrderAndRoundsOnce) {
  Random random(3);
  for (int extent = 1; extent <= 19; ++extent) {
    // 2 and 9 parts are long enough to be written past the caches.
    const int64_t count = extent == 2 || extent == 9 ? (1 << 19) + 32 * extent + 32
                          : extent % 2 == 0          ? random.between(1, 200)
                                                     : random.between(2040, 4300);
    Tensor values(DType::kFloat32, extent, count);
    values.generate([&](int64_t, int64_t) { return random.bell(); });
    std::vector<const float*> parts;
    std::vector<float> weights;
    for (int j = 0; j < extent; ++j) {
      parts.push_back(reinterpret_cast<const float*>(values.data()) + j * count);
      weights.push_back(static_cast<float>(random.bell()));
    }
    const auto expect = [&](DType dtype, bool weighted, Tensor* in_place) {
      Tensor expected(dtype, 1, count);
      expected.generate([&](int64_t, int64_t i) {
        float sum = 0;
        for (int j = 0; j < extent; ++j) sum += weighted ? parts[j][i] * weights[j] : parts[j][i];
        return sum;
      });
      const Tensor apart(dtype, 1, count);
      std::byte* out = (in_place != nullptr ? *in_place : apart).data();
      data_stages(machine()).reduce(parts.data(), weighted ? weights.data() : nullptr, extent,
                                    count, out, dtype);
      EXPECT_EQ(std::memcmp(out, expected.data(), count * (dtype == DType::kFloat32 ? 4 : 2)), 0)
          << extent << " x " << count;
    };
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const bool weighted : {false, true}) expect(dtype, weighted, nullptr);
    }
    expect(DType::kFloat32, false, &values);
  }
}

}  // namespace
}  // namespace woq::test
