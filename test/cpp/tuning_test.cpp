// The tuning table can make a call slower, but never wrong.
#include "plan/tuning.h"

#include <sys/stat.h>

#include <algorithm>
#include <iterator>

#include "base/names.h"
#include "host/tuning_file.h"
#include "plan/planner.h"
#include "scratch_folder.h"
#include "suite.h"
#include "support/tuned_call.h"

namespace woq::test {
namespace {

std::string fixture() {
  std::ifstream file(WOQ_GOLDEN_DIR "/tuning-v1.json");
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string fixture_with(const std::string& old_text, const std::string& new_text) {
  std::string text = fixture();
  return text.replace(text.find(old_text), old_text.size(), new_text);
}

Machine tuned(const std::string& text, const char* cpu = kTunedCpu, uint32_t more_isas = 0) {
  Machine machine;
  machine.cpus = 2;
  machine.isas |= more_isas;
  machine.tuning = std::make_shared<TuningTable>(parse_tuning_table(text, cpu));
  return machine;
}

// The problem of the fixture's second entry.
Problem decoding() {
  Problem problem;
  problem.m = 1;
  problem.n = problem.depth = 4096;
  problem.x_dtype = problem.y_dtype = DType::kBFloat16;
  problem.threads = 2;
  return problem;
}

std::string engine_for(const Problem& problem, const Machine& machine) {
  return name_of(*make_plan(problem, machine).numerics.engine);
}

TEST(Tuning, ATableThatAnEditorSavedReadsTheSame) {
  const std::string text =
      "\xEF\xBB\xBF" + fixture_with("{\n", "{\r\n\"note\": \"\\\"" + std::string(20, '[') + "\",");
  EXPECT_EQ(parse_tuning_table(text, kTunedCpu).plans.size(), 2);
}

TEST(Tuning, Version1StillReads) {
  Call call(tuned_spec());
  Runner runner(call, tuned(fixture()));
  const Plan plan = runner.default_plan();
  EXPECT_TRUE(plan.tuned);
  const Choices written{&engine_named("engine", "portable fp32"),
                        6,
                        48,
                        384,
                        false,
                        order_named("order", "horizontal"),
                        true,
                        2,
                        3,
                        16384,
                        false};
  EXPECT_TRUE(choices_of(plan) == written);
  runner.run(plan);
  EXPECT_EQ(find_error(call.y, Reference(call)), "");
}

TEST(Tuning, AnEntryServesOnlyItsOwnKey) {
  const Machine machine = tuned(fixture(), kTunedCpu, bit_of(Isa::kAvx2));
  const auto is_tuned = [&](auto change) {
    Problem problem = decoding();
    change(problem);
    return make_plan(problem, machine).tuned;
  };
  EXPECT_TRUE(is_tuned([](Problem& p) { p.threads = 8; }));  // of which the machine has 2
  EXPECT_FALSE(is_tuned([](Problem& p) { p.threads = 1; }));
  EXPECT_FALSE(is_tuned([](Problem& p) { p.m = 2; }));
  EXPECT_FALSE(is_tuned([](Problem& p) { p.format = Format::kInt4; }));
  EXPECT_FALSE(is_tuned([](Problem& p) { p.group_size = 32; }));
  EXPECT_FALSE(is_tuned([](Problem& p) { p.storage = Storage::kRows; }));
  EXPECT_FALSE(make_plan(decoding(), tuned(fixture(), "A third CPU", machine.isas)).tuned);
}

TEST(Tuning, NeverOverridesPrecisionIsaOrBatchInvariance) {
  const uint32_t avx2 = bit_of(Isa::kAvx2);
  Problem problem = decoding();
  EXPECT_EQ(engine_for(problem, tuned(fixture(), kTunedCpu, avx2)), "avx2 fp32");
  problem.batch_invariant = true;
  EXPECT_EQ(engine_for(problem, tuned(fixture(), kTunedCpu, avx2)), "avx2 int16");

  problem = decoding();
  problem.precision = Precision::kExact;
  const auto entry = [](const std::string& from, const std::string& to) {
    return fixture_with(R"("avx2 int16", "plan": {"engine": "avx2 fp32")",
                        '"' + from + R"(", "plan": {"engine": ")" + to + '"');
  };
  EXPECT_EQ(engine_for(problem, tuned(entry("avx2 fp32", "avx2 int16"), kTunedCpu, avx2)),
            "avx2 fp32");
  EXPECT_EQ(engine_for(problem, tuned(entry("portable fp32", "avx2 fp32"))), "portable fp32");
}

TEST(Tuning, MeasuredPeaksRankThePermittedEngines) {
  const uint32_t avx2 = bit_of(Isa::kAvx2);
  EXPECT_EQ(engine_for(decoding(), tuned(fixture(), "Another CPU", avx2)), "avx2 fp32");
  EXPECT_EQ(engine_for(decoding(), tuned(fixture_with("150000", "110000"), "Another CPU", avx2)),
            "avx2 int16");
  Problem exact = decoding();
  exact.precision = Precision::kExact;
  EXPECT_EQ(engine_for(exact, tuned(fixture_with("150000", "1"), "Another CPU", avx2)),
            "avx2 fp32");
}

TEST(Tuning, ABadEntryIsLeftOutAndTheOthersStay) {
  for (const char* nc : {"0", "40", "-16", "1048576", "4294967312", "48.0", "null", "\"48\"",
                         "18446744073709551615"}) {
    const TuningTable table =
        parse_tuning_table(fixture_with(R"("nc": 48)", R"("nc": )" + std::string(nc)), kTunedCpu);
    EXPECT_EQ(table.plans.size(), 1) << nc;
    EXPECT_NE(table.complaint.find("nc"), std::string::npos) << table.complaint;
  }
}

TEST(Tuning, AFileOfNoUseIsOnlyAWarning) {
  const ScratchFolder folder;
  const auto warning = [&](const std::string& path) {
    const TuningFile file = read_tuning_file(path, kTunedCpu);
    EXPECT_EQ(file.table, nullptr);
    return file.warning;
  };
  const auto has = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  EXPECT_EQ(warning(folder.path() + "/absent"), "");
  EXPECT_PRED2(has, warning(folder.write("cut", fixture().substr(0, 400))), "not JSON");
  EXPECT_PRED2(has, warning(folder.write("new", fixture_with(": 1,", ": 2,"))), "version 2");
  EXPECT_PRED2(has, warning(folder.write("big", std::string(9 << 20, ' '))), "over 8 MiB");
  EXPECT_PRED2(has, warning(folder.write("deep", std::string(1 << 20, '['))), "than 16 deep");
  EXPECT_PRED2(has, warning(folder.write("huge", fixture_with("1.125", "1e999"))), "not JSON");
  EXPECT_PRED2(has, warning(folder.write("list", "[]")), "\"version\" is missing");
  EXPECT_LT(warning(folder.write("long", '"' + std::string(1 << 20, 'a'))).size(), 500);
  EXPECT_PRED2(has, warning(folder.path()), "not a file");
  ASSERT_EQ(mkfifo((folder.path() + "/pipe").c_str(), 0600), 0);
  EXPECT_PRED2(has, warning(folder.path() + "/pipe"), "not a file");
  EXPECT_EQ(read_tuning_file(folder.write("good", fixture()), kTunedCpu).table->plans.size(), 2);
}

std::string mutate(std::string text, Random& random) {
  const auto anywhere = [&] { return random.between(0, static_cast<int64_t>(text.size()) - 1); };
  for (int64_t edits = random.between(1, 3); edits > 0; --edits) {
    const size_t at = anywhere();
    const size_t digit = text.find_first_of("123456789", random.between(200, 330));
    switch (random.between(0, 7)) {
      case 0:
        text[at] = static_cast<char>(random.bits());
        break;
      case 1:
        text.erase(at, std::min<size_t>(random.between(1, 40), text.size() - 1));
        break;
      case 2:
        text.insert(at, text.substr(anywhere(), random.between(1, 60)));
        break;
      case 3:
        text.insert(at, random.pick({"\\u", "\"", "[", "{", "-", "e9", ",", "null", "\\"}));
        break;
      default:  // mostly a number of the first plan, which leaves the text JSON
        if (digit == std::string::npos) break;
        text.replace(digit, text.find_first_not_of("0123456789", digit) - digit,
                     random.pick({"0", "1", "7", "16", "128", "1024", "8192", "2147483647"}));
    }
  }
  return text;
}

TEST(Tuning, NoMutationOfTheTableChangesAResult) {
  Call call(tuned_spec());
  Runner runner(call, tuned(fixture()));
  runner.run(runner.default_plan());
  const std::vector<uint64_t> right = call.y.bits();
  const std::string original = fixture();
  Random random(4);
  int refused = 0;
  std::vector<Choices> ran;
  for (int trial = 0; trial < 4000; ++trial) {
    const std::string text = mutate(original, random);
    Machine machine;
    try {
      machine = tuned(text);
    } catch (const std::invalid_argument&) {
      ++refused;
      continue;
    }
    const Plan plan = make_plan(runner.problem(), machine);
    ASSERT_LE(plan.threads, 2) << text;
    if (std::find(ran.begin(), ran.end(), choices_of(plan)) != ran.end()) continue;
    ran.push_back(choices_of(plan));
    runner.run(plan);
    ASSERT_EQ(call.y.bits(), right) << text;
  }
  EXPECT_GT(refused, 500);
  EXPECT_GT(ran.size(), 30);
}

}  // namespace
}  // namespace woq::test
