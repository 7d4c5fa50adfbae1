// Google Benchmark microbenchmarks of the public C++ API. Run with --help for the options.
#include <benchmark/benchmark.h>
#include <woq/linear.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr const char* kUsage = R"(woq_microbench [--NAME=VALUE]...   (a LIST has commas)
  --shapes=LIST     of NxK (4096x4096)
  --m=LIST          rows of x (1,16,64)
  --threads=LIST    0 takes OpenMP's count (0)
  --format=NAME     int8, int4, mxfp4 or nf4 (int8)
  --group_size=G    0 is one group a row (the format's)
  --dtype=NAME      bf16, fp16 or fp32 (bf16)
  --precision=NAME  auto, exact, int16 or int8 (auto)
  --layout=NAME     packed, nk or kn (packed)
  --cold_mib=N      of weight copies to rotate; 0 times a hot cache (twice the last cache)
and those of Google Benchmark:
)";

struct Setup {
  woq::Format format = woq::Format::kInt8;
  woq::DType dtype = woq::DType::kBFloat16;
  woq::Options options;
  bool packed = true;
  bool transposed = false;
  int64_t group_size = 0;
  int64_t cold_bytes = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t m = 0;
};

// Random codes and constant scales: no kernel's speed depends on their values.
class Weight {
 public:
  explicit Weight(const Setup& setup) {
    const bool bytes = setup.format == woq::Format::kInt8;
    const bool e8m0 = setup.format == woq::Format::kMxfp4;
    const int64_t width = bytes ? setup.k : (setup.k + 1) / 2;
    const int64_t groups = setup.group_size > 0 ? ((setup.k - 1) / setup.group_size) + 1 : 1;
    const int64_t scale_bytes = setup.n * groups * (e8m0 ? 1 : 2);
    size_ = (setup.n * width) + scale_bytes;
    codes_.resize((setup.n * width / 8) + 1);
    std::generate(codes_.begin(), codes_.end(), std::mt19937_64(setup.n));
    scales_.assign(scale_bytes, e8m0 ? 120 : 0x3c);  // about 2^-7 as E8M0, and twice over as bf16
    const auto matrix = [&](const void* data, woq::DType dtype, int64_t cols) {
      return setup.transposed ? woq::ConstMatrix(data, dtype, setup.n, cols, 1, setup.n)
                              : woq::ConstMatrix(data, dtype, setup.n, cols);
    };
    view_.format = setup.format;
    view_.codes = matrix(codes_.data(), bytes ? woq::DType::kInt8 : woq::DType::kUInt8, width);
    view_.scales =
        matrix(scales_.data(), e8m0 ? woq::DType::kUInt8 : woq::DType::kBFloat16, groups);
    view_.group_size = setup.group_size;
    view_.in_features = setup.k;
  }

  const woq::QuantizedWeight& view() const { return view_; }
  int64_t size() const { return size_; }

 private:
  std::vector<uint64_t> codes_;
  std::vector<uint8_t> scales_;
  woq::QuantizedWeight view_;
  int64_t size_ = 0;
};

// Random signs and fractions, with magnitudes from 1/4 to 4.
std::vector<uint16_t> random_x(const Setup& setup) {
  std::mt19937 random(setup.k);
  const bool half = setup.dtype == woq::DType::kFloat16;
  const uint32_t fraction_bits = half ? 10 : 7;
  const uint32_t quarter = (half ? 13U : 125U) << fraction_bits;
  // An fp32 is two of these, and takes its sign and exponent from the upper one.
  std::vector<uint16_t> x(setup.m * setup.k * (setup.dtype == woq::DType::kFloat32 ? 2 : 1));
  for (uint16_t& value : x) {
    value = (random() & 0x8000U) | (quarter + (random() % (4U << fraction_bits)));
  }
  return x;
}

benchmark::Counter rate(double per_iteration) {
  return {per_iteration, benchmark::Counter::kIsIterationInvariantRate};
}

template <typename Operand>
void time_calls(benchmark::State& state, const Setup& setup, const std::vector<Operand>& weights) {
  const std::vector<uint16_t> x_data = random_x(setup);
  std::vector<float> y_data(setup.m * setup.n);
  const woq::ConstMatrix x(x_data.data(), setup.dtype, setup.m, setup.k);
  const woq::Matrix y(y_data.data(), setup.dtype, setup.m, setup.n);
  woq::woq_linear(x, weights.back(), y, setup.options);
  size_t next = 0;
  for ([[maybe_unused]] auto iteration : state) {
    woq::woq_linear(x, weights[next], y, setup.options);
    benchmark::ClobberMemory();
    if (++next == weights.size()) next = 0;
  }
}

void linear(benchmark::State& state, const Setup& setup) {
  std::vector<std::unique_ptr<Weight>> owners;
  owners.push_back(std::make_unique<Weight>(setup));
  const Weight& first = *owners.front();
  const int64_t copies = ((setup.cold_bytes - 1) / first.size()) + 1;
  if (setup.packed) {
    std::vector<woq::PackedWeight> weights = {woq::pack(first.view())};
    for (int64_t i = 1; i < copies; ++i) weights.push_back(woq::pack(first.view()));
    time_calls(state, setup, weights);
  } else {
    std::vector<woq::QuantizedWeight> weights = {first.view()};
    for (int64_t i = 1; i < copies; ++i) {
      weights.push_back(owners.emplace_back(std::make_unique<Weight>(setup))->view());
    }
    time_calls(state, setup, weights);
  }
  state.counters["FLOP"] = rate(2.0 * static_cast<double>(setup.m * setup.n * setup.k));
  state.counters["weight_bytes"] = rate(static_cast<double>(first.size()));
}

// Into memory that is already mapped, so that page faults are no part of it.
void pack(benchmark::State& state, const Setup& setup) {
  const Weight weight(setup);
  const size_t size = woq::packed_size(weight.view());
  std::vector<std::byte> memory(size + 64);
  void* data = memory.data();
  size_t space = memory.size();
  std::align(64, size, data, space);
  for ([[maybe_unused]] auto iteration : state) {
    woq::pack_into(weight.view(), data, size, setup.options.threads);
  }
  state.counters["weight_bytes"] = rate(static_cast<double>(weight.size()));
}

void copy(benchmark::State& state, const Setup& setup) {
  const std::vector<char> from(Weight(setup).size(), 1);
  std::vector<char> to(from.size());
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(std::memcpy(to.data(), from.data(), from.size()));
    benchmark::ClobberMemory();
  }
  state.counters["weight_bytes"] = rate(static_cast<double>(from.size()));
}

class Flags {
 public:
  Flags(int argc, char** argv) {
    for (const std::string argument : std::vector<const char*>(argv + 1, argv + argc)) {
      const size_t equals = argument.find('=');
      if (equals == std::string::npos) {
        throw std::invalid_argument(argument + " is not of the form --NAME=VALUE");
      }
      values_[argument.substr(0, equals)] = argument.substr(equals + 1);
    }
  }

  std::string take(const std::string& name, const std::string& fallback) {
    const auto entry = values_.extract(name);
    return entry ? entry.mapped() : fallback;
  }

  template <typename Value>
  Value choose(const std::string& name, const std::string& fallback,
               const std::map<std::string, Value>& choices) {
    const std::string text = take(name, fallback);
    if (choices.count(text) == 0) throw std::invalid_argument(name + " cannot be " + text);
    return choices.at(text);
  }

  void refuse_the_rest() const {
    if (!values_.empty()) throw std::invalid_argument("unknown option " + values_.begin()->first);
  }

 private:
  std::map<std::string, std::string> values_;
};

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

int64_t number(const std::string& text, int64_t least) {
  int64_t value = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < least ||
      value > woq::kMaxFeatures) {
    throw std::invalid_argument("'" + text + "' is not a number from " + std::to_string(least) +
                                " to " + std::to_string(woq::kMaxFeatures));
  }
  return value;
}

int64_t last_cache_mib() {
  const benchmark::CPUInfo& cpu = benchmark::CPUInfo::Get();
  if (cpu.caches.empty()) return 64;
  const int64_t count = std::max(1, cpu.num_cpus / std::max(1, cpu.caches.back().num_sharing));
  return (count * cpu.caches.back().size / (1 << 20)) + 1;
}

Setup read_setup(Flags& flags) {
  using woq::DType, woq::Format, woq::Precision;
  Setup setup;
  setup.format = flags.choose<Format>("--format", "int8",
                                      {{"int8", Format::kInt8},
                                       {"int4", Format::kInt4},
                                       {"mxfp4", Format::kMxfp4},
                                       {"nf4", Format::kNf4}});
  setup.dtype = flags.choose<DType>(
      "--dtype", "bf16",
      {{"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}, {"fp32", DType::kFloat32}});
  setup.options.precision = flags.choose<Precision>("--precision", "auto",
                                                    {{"auto", Precision::kAuto},
                                                     {"exact", Precision::kExact},
                                                     {"int16", Precision::kInt16},
                                                     {"int8", Precision::kInt8},
                                                     {"bf16", Precision::kBf16}});
  const int layout = flags.choose<int>("--layout", "packed", {{"packed", 0}, {"nk", 1}, {"kn", 2}});
  setup.packed = layout == 0;
  setup.transposed = layout == 2;
  const std::map<Format, std::string> group_sizes = {
      {Format::kInt8, "0"}, {Format::kInt4, "128"}, {Format::kMxfp4, "32"}, {Format::kNf4, "64"}};
  setup.group_size = number(flags.take("--group_size", group_sizes.at(setup.format)), 0);
  const std::string cold_mib = flags.take("--cold_mib", std::to_string(2 * last_cache_mib()));
  setup.cold_bytes = number(cold_mib, 0) * (1 << 20);
  return setup;
}

void add(const std::string& name, void (*function)(benchmark::State&, const Setup&),
         const Setup& setup, benchmark::TimeUnit unit = benchmark::kMicrosecond) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns it
  benchmark::RegisterBenchmark(name.c_str(), function, setup)->UseRealTime()->Unit(unit);
}

void add_benchmarks(Flags flags) {
  Setup setup = read_setup(flags);
  const auto shapes = split(flags.take("--shapes", "4096x4096"), ',');
  const auto rows = split(flags.take("--m", "1,16,64"), ',');
  const auto thread_counts = split(flags.take("--threads", "0"), ',');
  flags.refuse_the_rest();
  for (const std::string& shape : shapes) {
    const auto sizes = split(shape, 'x');
    if (sizes.size() != 2) throw std::invalid_argument("'" + shape + "' is not NxK");
    setup.n = number(sizes[0], 1);
    setup.k = number(sizes[1], 1);
    for (const std::string& threads : thread_counts) {
      setup.options.threads = static_cast<int>(number(threads, 0));
      const std::string where = std::string(shape).append("/threads:").append(threads);
      for (const std::string& m : rows) {
        setup.m = number(m, 1);
        add(("linear/" + where).append("/m:").append(m), linear, setup);
      }
      add("pack/" + where, pack, setup);
    }
    add("memcpy/" + shape + "/threads:1", copy, setup);
  }
  setup.n = setup.k = 64;
  setup.m = 1;
  setup.cold_bytes = 0;
  add("call/64x64/m:1", linear, setup, benchmark::kNanosecond);
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv, [] {
    std::cout << kUsage;
    benchmark::PrintDefaultHelp();
  });
  add_benchmarks(Flags(argc, argv));
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "woq_microbench: error: " << error.what() << '\n';
  return 2;
}
