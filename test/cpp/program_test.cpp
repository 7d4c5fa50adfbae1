// The executor, on programs that are written out here.
#include <gtest/gtest.h>
#include <omp.h>
#include <woq/quantize.h>

#include <atomic>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "base/parallel.h"
#include "program/critical_path.h"
#include "program/executor.h"
#include "program/loop.h"
#include "suite.h"
#include "support/numbers.h"
#include "support/random.h"

namespace woq::test {
namespace {

using Floats = std::vector<float>;
using std::to_string;

Floats draw(int64_t count, uint64_t seed, double spread = 1) {
  Random random(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(spread * random.bell());
  return values;
}

int64_t address(const void* data) { return reinterpret_cast<int64_t>(data); }

// Lets regions have more threads than the machine has CPUs.
class ManyThreads {
 public:
  ManyThreads() { omp_set_num_threads(7); }
  ManyThreads(const ManyThreads&) = delete;
  ManyThreads& operator=(const ManyThreads&) = delete;
  ~ManyThreads() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

class Loops : public IsaTest {
 protected:
  static void run(const std::string& text, const std::vector<int64_t>& arguments) {
    const program::Program parsed = program::parse(text);
    program::run_loop(std::get<program::LoopStep>(parsed.steps.at(0)), arguments.data(),
                      program::stages_of(machine()), 1);
  }
};
WOQ_FOR_EACH_ISA(Loops);

TEST_P(Loops, FunctionsAreWithinAFewRoundingsOfFloat64) {
  const std::pair<const char*, std::function<double(double)>> functions[] = {
      {"exp", [](double x) { return std::exp(x); }},
      {"tanh", [](double x) { return std::tanh(x); }},
      {"sigmoid", [](double x) { return 1 / (1 + std::exp(-x)); }},
      {"silu", [](double x) { return x / (1 + std::exp(-x)); }},
      {"gelu", [](double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }},
      {"rsqrt", [](double x) { return 1 / std::sqrt(x); }},
  };
  for (const double spread : {1e-3, 1.0, 20.0}) {
    const Floats x = draw(3001, 1, spread);
    for (const auto& [name, function] : functions) {
      Floats y(x.size());
      run(std::string("loop 1 1 0 1 ") + name +
              " -1 1  at 1 0 float32 2 1 3001 0 1  at 0 0 float32 2 1 3001 0 1",
          {address(x.data()), address(y.data())});
      for (size_t i = 0; i < x.size(); ++i) {
        const double expected = function(x[i]);
        const double allowed = 1e-6 * (std::abs(expected) + (name[0] == 'g' ? std::abs(x[i]) : 0));
        ASSERT_TRUE(std::isnan(expected) ? std::isnan(y[i]) : std::abs(y[i] - expected) <= allowed)
            << name << " of " << x[i] << " is " << y[i];
      }
    }
  }
}

TEST_P(Loops, OperandsMayHaveAnyTypeAndStrides) {
  for (const DType dtype : kActivationTypes) {
    for (const auto& [rows, cols] : {std::pair(3, 5), std::pair(32, 80), std::pair(70, 1100)}) {
      const int64_t count = int64_t{rows} * cols, size = bytes_of(dtype);
      std::vector<std::byte> a(count * size), y(count * size);
      const Floats values = draw(count, 2), b = draw(rows, 3);
      for (int64_t i = 0; i < count; ++i) write_number(&a[i * size], dtype, values[i]);
      const std::string shape = " 2 " + to_string(rows) + " " + to_string(cols) + " ";
      const std::string across = name_of(dtype) + shape + to_string(cols) + " 1 ";
      const std::string down = name_of(dtype) + shape + "1 " + to_string(rows) + " ";
      for (const bool reads_down : {false, true}) {
        std::string text = "loop 1 1 0 1 subtract -1 2 at 0 0 ";
        text.append(reads_down ? across : down)
            .append("at 1 0 ")
            .append(reads_down ? down : across);
        run(text.append("at 2 0 float32").append(shape).append("1 0"),
            {address(y.data()), address(a.data()), address(b.data())});
        for (int64_t i = 0; i < count; ++i) {
          const int64_t turned = i % cols * rows + i / cols;
          const auto value =
              static_cast<float>(read_number(&a[(reads_down ? turned : i) * size], dtype));
          ASSERT_EQ(read_number(&y[(reads_down ? i : turned) * size], dtype),
                    round_to(dtype, value - b[i / cols]));
        }
      }
    }
  }
}

TEST_P(Loops, SumsRunAlongRowsOrDownColumns) {
  constexpr int kRows = 70, kCols = 1100;
  const Floats a = draw(int64_t{kRows} * kCols, 4), b = draw(kCols, 5);
  Floats along(kRows), down(kCols);
  run("loop 1 1 0 2"
      " sum -1 2 at 2 0 float32 2 70 1100 1 0 at 0 0 float32 2 70 1100 1100 1"
      " at 1 0 float32 2 70 1100 0 1"
      " largest -1 1 at 3 0 float32 2 70 1100 0 1 at 0 0 float32 2 70 1100 1100 1",
      {address(a.data()), address(b.data()), address(along.data()), address(down.data())});
  Floats largest(kCols, -INFINITY);
  for (int row = 0; row < kRows; ++row) {
    double sum = 0, size = 0;
    for (int col = 0; col < kCols; ++col) {
      const double term = double{a[row * kCols + col]} * b[col];
      sum += term;
      size += std::abs(term);
      largest[col] = std::max(largest[col], a[row * kCols + col]);
    }
    EXPECT_NEAR(along[row], sum, 1e-6 * size);
  }
  EXPECT_EQ(down, largest);
}

TEST_P(Loops, MatricesAreMultipliedAndSolvedFor) {
  constexpr int kRows = 23, kCols = 80;
  const Floats a = draw(int64_t{kRows} * kRows, 8, 0.1), b = draw(int64_t{kRows} * kCols, 9);
  Floats product(b.size()), solved(b.size());
  const std::string wide = " 0 float32 2 23 80 80 1 ";
  const std::string operands = wide + "at 0 0 float32 2 23 23 1 23 at 1" + wide;
  run("loop 1 1 0 2 matrix_product -1 2 at 2" + operands + "solve_lower -1 2 at 3" + operands,
      {address(a.data()), address(b.data()), address(product.data()), address(solved.data())});
  std::vector<double> x(b.begin(), b.end());
  for (int i = 0; i < kRows * kCols; ++i) {
    double sum = 0;
    for (int k = 0; k < kRows; ++k) {
      const double factor = a[k * kRows + i / kCols];
      sum += factor * b[k * kCols + i % kCols];
      if (k < i / kCols) x[i] -= factor * x[k * kCols + i % kCols];
    }
    ASSERT_NEAR(product[i], sum, 2e-6) << i;
    ASSERT_NEAR(solved[i], x[i], 2e-6) << i;
  }
}

// For 40 tokens of 256 values: a norm, products to q, k and v, an append behind 300 cached
// positions, attention by 4 heads of 64, and the top 3 of each token's result.
class SmallLayer {
 public:
  static constexpr int kTokens = 40, kWidth = 256, kHeads = 4, kSize = 64, kLength = 340;

  SmallLayer() {
    for (int i = 0; i < 3; ++i) {
      Random random(10 + i);
      for (int8_t& code : codes_[i]) code = static_cast<int8_t>(random.between(-127, 127));
      QuantizedWeight weight;
      weight.codes = {codes_[i].data(), DType::kInt8, kWidth, kWidth};
      weight.scales = {&kScale, DType::kFloat32, 1, 1};
      packed_.push_back(pack(weight));
    }
    const std::string rows = " float32 2 40 256 256 1 ", heads = " float32 4 1 4 40 64 0 64 256 1 ";
    std::string text = "loop 40 3 64 3 sum 0 2 local 0 float32 2 40 256 1 0 at 1 0" + rows +
                       "at 1 0" + rows +
                       "rsqrt 0 1 local 32 float32 2 40 1 1 0 local 0 float32 2 40 1 1 0 " +
                       "multiply 0 2 at 0 0" + rows + "at 1 0" + rows +
                       "local 32 float32 2 40 256 1 0 " + "product exact 0 at 0 0" + rows + "3 ";
    for (int i = 0; i < 3; ++i) {
      text.append("at " + to_string(2 + i) + " 0 uint8 2 1 " + to_string(packed_[i].size()))
          .append(" 0 1 none at 0 " + to_string(40960 * (i + 1)))
          .append(rows);
    }
    program_ = program::parse(
        text + "append at 0 81920" + heads + "described 8 float32 append at 0 122880" + heads +
        "described 17 float32 attention 0.125 0 1 at 0 40960" + heads +
        "described 8 float32 described 17 float32 none none at 5 0" + heads + "top 1 at 5 0" +
        rows + "at 6 0 float32 2 40 3 3 1 at 7 0 int64 2 40 3 3 1");
    arguments_ = {address(workspace_.data()), address(x_.data())};
    for (const PackedWeight& weight : packed_) arguments_.push_back(address(weight.data()));
    arguments_.insert(arguments_.end(),
                      {address(y.data()), address(top.data()), address(columns.data())});
    for (Floats& cache : caches_) {
      arguments_.insert(arguments_.end(), {address(cache.data()), 1, kHeads, kLength, kSize, 0,
                                           int64_t{kLength} * kSize, kSize, 0});
    }
  }

  std::vector<program::Call> calls() const { return {{&program_, arguments_.data()}}; }

  std::vector<double> expected() const {
    std::vector<double> q(y.size()), result(y.size());
    std::vector<double> k(caches_[0].begin(), caches_[0].end()),
        v(caches_[1].begin(), caches_[1].end());
    for (int t = 0; t < kTokens; ++t) {
      double squares = 0;
      for (int i = 0; i < kWidth; ++i) squares += std::pow(x_[t * kWidth + i], 2);
      for (int n = 0; n < 3 * kWidth; ++n) {
        const int col = n % kWidth, at = (col / kSize * kLength + 300 + t) * kSize + col % kSize;
        double& sum = n < kWidth ? q[t * kWidth + col] : n < 2 * kWidth ? k[at] : v[at];
        sum = 0;
        for (int i = 0; i < kWidth; ++i) {
          sum += x_[t * kWidth + i] / std::sqrt(squares) * codes_[n / kWidth][col * kWidth + i] *
                 kScale;
        }
      }
    }
    for (int row = 0; row < kTokens * kHeads; ++row) {
      double total = 0;
      for (int key = 0; key <= 300 + row / kHeads; ++key) {
        const int at = (row % kHeads * kLength + key) * kSize;
        double score = 0;
        for (int d = 0; d < kSize; ++d) score += q[row * kSize + d] * k[at + d] / 8;
        total += std::exp(score);
        for (int d = 0; d < kSize; ++d) result[row * kSize + d] += std::exp(score) * v[at + d];
      }
      for (int d = 0; d < kSize; ++d) result[row * kSize + d] /= total;
    }
    return result;
  }

  Floats y = Floats(kTokens * kWidth), top = Floats(kTokens * 3);
  std::vector<int64_t> columns = std::vector<int64_t>(kTokens * 3);

 private:
  static constexpr float kScale = 1.0F / 64;

  Floats x_ = draw(kTokens * kWidth, 6), workspace_ = Floats(4 * kTokens * kWidth);
  Floats caches_[2] = {draw(kLength * kWidth, 7), draw(kLength * kWidth, 8)};
  std::vector<std::vector<int8_t>> codes_{3, std::vector<int8_t>(kWidth * kWidth)};
  std::vector<PackedWeight> packed_;
  program::Program program_;
  std::vector<int64_t> arguments_;
};

TEST(Executor, ALayerIsRightAndHasTheSameBitsOnAnyNumberOfThreads) {
  const ManyThreads many;
  SmallLayer first;
  const std::vector<double> expected = first.expected();
  program::execute(first.calls(), 1);
  for (size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(first.y[i], expected[i], 1e-5) << i;
  for (int t = 0; t < SmallLayer::kTokens; ++t) {
    const auto row = first.y.begin() + t * SmallLayer::kWidth;
    Floats sorted(row, row + SmallLayer::kWidth);
    std::sort(sorted.rbegin(), sorted.rend());
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(first.top[3 * t + i], sorted[i]);
      EXPECT_EQ(row[first.columns[3 * t + i]], sorted[i]);
    }
  }
  for (const int threads : {2, 3, 7}) {
    SmallLayer other;
    program::execute(other.calls(), threads);
    EXPECT_EQ(other.y, first.y) << threads << " threads";
    EXPECT_EQ(other.columns, first.columns);
  }
}

TEST(Executor, AnEpilogueTakesEachTileOfAPairOfWeights) {
  constexpr int kRows = 70, kCols = 1100, kDepth = 64;
  constexpr float kScale = 1.0F / 64;
  const ManyThreads many;
  Random random(20);
  std::vector<int8_t> codes(size_t{2} * kCols * kDepth);
  for (int8_t& code : codes) code = static_cast<int8_t>(random.between(-127, 127));
  Floats x(size_t{kRows} * kDepth);
  for (float& value : x) value = static_cast<float>(random.between(-4, 4));
  std::vector<PackedWeight> packed;
  const std::string shape = " 2 70 1100 1100 1 ", floats = " float32" + shape;
  const std::string rounded = "local 1 bfloat16" + shape;
  std::string text = "product exact 0 at 0 0 float32 2 70 64 64 1 2";
  for (const int i : {0, 1}) {
    QuantizedWeight weight;
    weight.codes = {codes.data() + int64_t{i} * kCols * kDepth, DType::kInt8, kCols, kDepth};
    weight.scales = {&kScale, DType::kFloat32, 1, 1};
    packed.push_back(pack(weight));
    text.append(" at " + to_string(2 + i) + " 0 uint8 2 1 " + to_string(packed[i].size()))
        .append(" 0 1 none ")
        .append(i == 0 ? "local 0" + floats : rounded);
  }
  const program::Program parsed =
      program::parse(text + "2 maximum -1 2 local 2" + floats + "local 0" + floats +
                     "float 0 multiply -1 2 at 1 0" + floats + "local 2" + floats + rounded);
  for (const int threads : {1, 3, 7}) {
    Floats y(size_t{kRows} * kCols);
    const int64_t arguments[] = {address(x.data()), address(y.data()), address(packed[0].data()),
                                 address(packed[1].data())};
    program::execute({{&parsed, arguments}}, threads);
    for (int i = 0; i < kRows * kCols; ++i) {
      double gate = 0, up = 0;  // both are exact in fp32
      for (int k = 0; k < kDepth; ++k) {
        const double value = double{kScale} * x[i / kCols * kDepth + k];
        gate += value * codes[i % kCols * kDepth + k];
        up += value * codes[(kCols + i % kCols) * kDepth + k];
      }
      ASSERT_EQ(y[i], std::max(gate, 0.0) * round_to(DType::kBFloat16, up)) << i;
    }
  }
}

TEST(Executor, TheModelledPathShortensWithMoreCores) {
  const SmallLayer layer;
  Machine machine = machine_up_to(Isa::kPortable);
  double cycles[2] = {};
  for (const int many : {0, 1}) {
    machine.cpus = many != 0 ? 32 : 1;
    for (const auto& step : program::model_steps(layer.calls(), machine, machine.cpus)) {
      EXPECT_LE(step.threads, machine.cpus);
      cycles[many] += step.cycles;
    }
  }
  EXPECT_LT(4 * cycles[1], cycles[0]);
}

TEST(Executor, MalformedTextIsRefused) {
  for (const char* text :
       {"jump", "loop 1 1 0 1", "loop 0 1 0 1", "top 1 at 0 0 complex 2", "top x",
        "append at 0 0 float32 2 1 1 0 0 none",
        "loop 4 1 0 1 exp 0 1 at 0 0 float32 2 3 1 1 0 float 1",
        "loop 1 1 0 1 matrix_product -1 2 at 0 0 float32 2 3 5 5 1 float 1 float 1"}) {
    EXPECT_THROW(program::parse(text), std::invalid_argument) << text;
  }
  const std::string cell = " float32 2 1 1 0 0 ";
  const std::string product =
      "product auto 0 none 1 none none local 0" + cell + "1 exp -1 1 local ";
  EXPECT_NO_THROW(program::parse(product + "11" + cell + "float 1"));
  EXPECT_THROW(program::parse(product + "12" + cell + "float 1"), std::invalid_argument);
}

TEST(Teams, EveryStepRunsInTheOneRegion) {
  const ManyThreads many;
  std::atomic<int64_t> total{0}, nested{0};
  Team::lead(5, [&](Team& /*team*/) {
    for (int step = 0; step < 200; ++step) {
      parallel_for(step, 1 + step % 7, [&](int64_t index) {
        total += index;
        nested += omp_get_level() != 1;
      });
      run_team(1 + step % 6, 5, [&](Teammate self) { total += self.index == self.team_size - 1; });
    }
  });
  EXPECT_EQ(total, 200 * 199 * 198 / 6 + 200);
  EXPECT_EQ(nested, 0);
  EXPECT_EQ(Team::current(), nullptr);
}

TEST(Teams, WhatTheLeaderThrowsReachesTheCaller) {
  const ManyThreads many;
  EXPECT_THROW(Team::lead(3, [](Team& /*team*/) { throw std::bad_alloc(); }), std::bad_alloc);
  EXPECT_EQ(Team::current(), nullptr);
}

}  // namespace
}  // namespace woq::test
