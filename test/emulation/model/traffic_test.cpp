// What the tile engines do with memory and with the multiplier, counted on the model under the
// planner's own blocking for a Sapphire Rapids core.
#include <algorithm>
#include <map>
#include <set>

#include "base/rounding.h"
#include "model/machine.h"
#include "suite.h"

namespace woq::test {
namespace {

using kernel::LoopOrder;
using model::Event;

constexpr int64_t kL1Bytes = 48 << 10;

class Counters : public model::Observer {
 public:
  void see(Event event, const void* /*address*/, size_t /*bytes*/) override {
    ++counts[event];
    if (event == Event::kOperandStore && counts[Event::kMultiply] == 0) ++lines_before_multiplies;
    if (event == Event::kMultiply) lines_in_a_row_ = 0;
    if (event == Event::kOperandStore && counts[Event::kMultiply] != 0) {
      most_lines_between_multiplies = std::max(most_lines_between_multiplies, ++lines_in_a_row_);
    }
  }

  std::map<Event, int64_t> counts;
  int64_t lines_before_multiplies = 0;
  int64_t most_lines_between_multiplies = 0;

 private:
  int64_t lines_in_a_row_ = 0;
};

// 64 sets that each drop their least recently used line. It counts the tile loads from lines that
// dequantized B was stored to.
class L1Cache : public model::Observer {
 public:
  // With `takes_hint`, a line that a streaming load brings in is the next of its set to go.
  L1Cache(int64_t bytes, bool takes_hint) : ways_(bytes / 64 / 64), takes_hint_(takes_hint) {}

  void see(Event event, const void* address, size_t bytes) override {
    const auto first = reinterpret_cast<uintptr_t>(address);
    for (uintptr_t line = first / 64; bytes != 0 && line <= (first + bytes - 1) / 64; ++line) {
      const bool hit = touch(line, event == Event::kTileStream && takes_hint_);
      if (event == Event::kOperandStore) buffer.insert(line);
      if ((event == Event::kTileLoad || event == Event::kTileStream) && buffer.count(line) != 0) {
        ++loads_;
        misses_ += hit ? 0 : 1;
      }
    }
  }

  double miss_rate() const { return static_cast<double>(misses_) / static_cast<double>(loads_); }

  std::set<uintptr_t> buffer;

 private:
  bool touch(uintptr_t line, bool streaming) {
    std::vector<uintptr_t>& set = sets_[line % 64];  // the oldest line first
    const auto found = std::find(set.begin(), set.end(), line);
    const bool hit = found != set.end();
    if (hit && streaming) return true;
    if (hit || set.size() == ways_) set.erase(hit ? found : set.begin());
    set.insert(streaming ? set.begin() : set.end(), line);
    return hit;
  }

  size_t ways_;
  bool takes_hint_;
  std::vector<uintptr_t> sets_[64];
  int64_t loads_ = 0;
  int64_t misses_ = 0;
};

std::vector<const Engine*> tile_engines(bool folds_to_integers) {
  std::vector<const Engine*> engines;
  for (const Engine* engine : engines_of(Isa::kAmx)) {
    if (engine->folds_to_integers() == folds_to_integers) engines.push_back(engine);
  }
  return engines;
}

class Traffic : public testing::TestWithParam<const Engine*> {
 protected:
  static const Engine& engine() { return *GetParam(); }
  static int64_t lines_of_b(const Spec& spec) {
    return spec.n * spec.k * engine().value_bytes / 64;
  }

  static Spec layer(Format format, int64_t m, int64_t n, int64_t k) {
    Spec spec = shaped(m, n, k);
    spec.weight.format = format;
    spec.weight.group_size = format == Format::kInt8 ? 0 : 128;
    spec.precision = Precision::kInt8;  // which permits every engine
    return spec;
  }

  // Runs the call under the engine's plan, as `change` leaves it, and checks the result.
  template <typename Change>
  static Plan observe(const Spec& spec, model::Observer& observer, Change change) {
    Machine machine = machine_up_to(Isa::kAmx);
    machine.l1_bytes = kL1Bytes;
    machine.l2_bytes = 2 << 20;
    Call call(spec);
    Runner runner(call, machine);
    Plan plan = runner.plan_for(engine()).value();  // NOLINT(bugprone-unchecked-optional-access)
    change(plan);
    model::observer = &observer;
    runner.run(plan);
    model::observer = nullptr;
    EXPECT_EQ(find_error(call.y, Reference(call, folds_of(engine()))), "");
    return plan;
  }

  static Plan observe(const Spec& spec, model::Observer& observer) {
    return observe(spec, observer, [](Plan&) {});
  }
};
INSTANTIATE_TEST_SUITE_P(, Traffic, testing::ValuesIn(tile_engines(false)),
                         [](const auto& info) { return label(*info.param); });

TEST_P(Traffic, EachBTileIsDequantizedOnceForEachMcBlock) {
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    for (const LoopOrder order : {LoopOrder::kVertical, LoopOrder::kHorizontal}) {
      const Spec spec = layer(format, 200, 80, 384);
      Counters counters;
      observe(spec, counters, [&](Plan& plan) {
        plan.order = order;
        plan.mc = 96;
        plan.kc = 128;
      });
      EXPECT_EQ(counters.counts[Event::kOperandStore], 3 * lines_of_b(spec)) << to_string(spec);
    }
  }
}

TEST_P(Traffic, TailsTakeNoMultiplyAndNoConfigurationThatTheyDoNotNeed) {
  for (const int64_t m : {5, 16, 17, 32, 33, 48, 49}) {
    const Spec spec = layer(Format::kInt8, m, 48, 256);
    Counters counters;
    observe(spec, counters);
    EXPECT_EQ(counters.counts[Event::kMultiply], ceil_div(m, 16) * lines_of_b(spec) / 16) << m;
    EXPECT_EQ(counters.counts[Event::kConfigure], 1) << m;
  }
}

TEST_P(Traffic, OnlyTheFirstBTileIsDequantizedApartFromTheMultiplies) {
  for (const int64_t m : {16, 64}) {
    Counters counters;
    const Plan plan = observe(layer(Format::kInt4, m, 64, 1024), counters);
    EXPECT_EQ(counters.lines_before_multiplies, plan.kc * 32 * engine().value_bytes / 64);
    EXPECT_LE(counters.most_lines_between_multiplies, 16) << m;
  }
}

TEST_P(Traffic, TheVerticalBuffersStayInL1) {
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    for (const int64_t m : {16, 32, 64}) {
      const Spec spec = layer(format, m, 64, 2048);
      L1Cache hinted(kL1Bytes, true);
      L1Cache plain(kL1Bytes, false);
      const Plan plan = observe(spec, hinted);
      observe(spec, plain);
      ASSERT_EQ(plan.order, LoopOrder::kVertical);
      EXPECT_EQ(hinted.buffer.size(), 2U * plan.kc * 32 * engine().value_bytes / 64);
      EXPECT_LE(hinted.miss_rate(), 0.01) << to_string(spec);
      EXPECT_LE(plain.miss_rate(), 0.1) << to_string(spec);
    }
  }
}

TEST_P(Traffic, MoreRowsThanThatGoHorizontally) {
  Counters counters;
  EXPECT_EQ(observe(layer(Format::kInt8, 65, 32, 256), counters).order, LoopOrder::kHorizontal);
}

TEST_P(Traffic, BuffersThatAreTooLargeWouldBeNoticed) {
  L1Cache cache(kL1Bytes, true);
  observe(layer(Format::kInt8, 64, 32, 2048), cache, [](Plan& plan) { plan.kc = 2048; });
  EXPECT_GT(cache.miss_rate(), 0.5);
}

using FoldedTraffic = Traffic;
INSTANTIATE_TEST_SUITE_P(, FoldedTraffic, testing::ValuesIn(tile_engines(true)),
                         [](const auto& info) { return label(*info.param); });

TEST_P(FoldedTraffic, SumsLeaveTheTilesOnceForEightMultiplies) {
  for (const int64_t m : {16, 49, 80, 96}) {
    Spec spec = layer(Format::kInt4, m, 48, 1024);
    spec.weight.scales.extent = Extent::kRow;  // so that no group is folded in a pass of its own
    Counters counters;
    observe(spec, counters);
    EXPECT_EQ(counters.counts[Event::kMultiply], ceil_div(m, 16) * lines_of_b(spec) / 16) << m;
    EXPECT_EQ(counters.counts[Event::kTileStore], counters.counts[Event::kMultiply] / 8 * 16) << m;
    EXPECT_EQ(counters.counts[Event::kConfigure], 1) << m;
  }
}

}  // namespace
}  // namespace woq::test
