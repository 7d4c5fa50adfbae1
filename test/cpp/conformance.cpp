// Runs seeded random calls on every engine that the CPU has, and checks each element against
// float64. It needs no test framework, so that it can run under emulators and on others' hardware.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <exception>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "host/host.h"
#include "plan/numerics.h"
#include "plan/planner.h"
#include "support/draw.h"
#include "support/reference.h"
#include "support/round_trip.h"
#include "support/runner.h"

namespace woq::test {
namespace {

constexpr const char* kUsage = R"(usage: conformance [OPTION]...
  --seed N       which cases to draw (default 1)
  --cases N      how many (default 2000)
  --size N       the largest M * N * K (default 200000)
  --isa NAME     only the engines of this instruction set, which must be usable; may be repeated
  --threads N    this many threads in every case (default: drawn)
  --case N       run only this one of the cases, and describe it first
  --refuse-amx   have Linux refuse AMX to this process
The exit status is 0 if all is right, 1 if not, and 2 for bad options.
)";

struct Settings {
  int64_t seed = 1;
  int64_t cases = 2000;
  int64_t size = 200000;
  int64_t threads = 0;
  int64_t only_case = -1;
  bool refuse_amx = false;
  std::vector<std::string> isas;
};

int64_t parse_number(const std::string& option, const std::string& text, int64_t least,
                     int64_t most) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || value < least || value > most) {
    throw std::invalid_argument(option + " is \"" + text + "\"; it must be a whole number from " +
                                std::to_string(least) + " to " + std::to_string(most));
  }
  return value;
}

Settings parse(const std::vector<std::string>& arguments) {
  Settings settings;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& option = arguments[i];
    const auto text = [&] {
      if (++i == arguments.size()) throw std::invalid_argument(option + " needs a value");
      return arguments[i];
    };
    if (option == "--seed") {
      settings.seed = parse_number(option, text(), 0, INT32_MAX);
    } else if (option == "--cases") {
      settings.cases = parse_number(option, text(), 1, INT32_MAX);
    } else if (option == "--size") {
      settings.size = parse_number(option, text(), 64, INT32_MAX);
    } else if (option == "--threads") {
      settings.threads = parse_number(option, text(), 1, 1024);
    } else if (option == "--case") {
      settings.only_case = parse_number(option, text(), 0, INT32_MAX);
    } else if (option == "--isa") {
      settings.isas.push_back(text());
    } else if (option == "--refuse-amx") {
      settings.refuse_amx = true;
    } else {
      throw std::invalid_argument(option + " is not an option");
    }
  }
  return settings;
}

// Linux grants AMX only if every signal stack has room for the 8 KiB of tiles and the rest.
void install_small_signal_stack() {
  static std::array<char, 8192> memory;
  stack_t stack{};
  stack.ss_sp = memory.data();
  stack.ss_size = memory.size();
  if (sigaltstack(&stack, nullptr) != 0) throw std::runtime_error("sigaltstack failed");
}

std::array<char, 64> last_words;

void name_the_case_on_a_crash() {
  struct sigaction action{};
  action.sa_flags = SA_RESETHAND;  // the instruction runs again, and then ends the process
  action.sa_handler = [](int) {
    [[maybe_unused]] const auto ignored =
        write(STDOUT_FILENO, last_words.data(), std::strlen(last_words.data()));
  };
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigaction(signal, &action, nullptr);
}

// The ways in which a tile goes through an engine.
enum Path : uint8_t { kFused, kVertical, kHorizontal, kPaths };
constexpr const char* kPathNames[kPaths] = {"fused", "vertical", "horizontal"};

// A fold has its own loops, and so has one path.
bool has_path(const Engine& engine, Path path) {
  return engine.folds_to_integers() ? path == kFused : path != kFused || !engine.uses_tiles();
}

struct Target {
  const Engine* engine;
  Path path;
};

std::vector<Target> targets_of(const Settings& settings) {
  std::vector<Isa> isas = usable_isas();
  if (!settings.isas.empty()) {
    std::vector<Isa> named;
    for (const std::string& name : settings.isas) {
      const auto found =
          std::find_if(isas.begin(), isas.end(), [&](Isa isa) { return name == name_of(isa); });
      if (found == isas.end()) throw std::runtime_error("--isa " + name + " is not usable here");
      named.push_back(*found);
    }
    isas = named;
  }
  std::vector<Target> targets;
  for (const Isa isa : isas) {
    for (const Engine* engine : engines_of(isa)) {
      for (const Path path : {kFused, kVertical, kHorizontal}) {
        if (has_path(*engine, path)) targets.push_back({engine, path});
      }
    }
  }
  return targets;
}

// Judged from the description alone, which spares making operands for most that it cannot serve.
bool may_serve(const Engine& engine, const Spec& spec) {
  Problem problem;
  problem.m = spec.m;
  problem.format = spec.weight.format;
  problem.x_dtype = spec.mxfp4_x ? DType::kBFloat16 : spec.x_dtype;
  problem.y_dtype = spec.y_dtype;
  problem.x_is_mxfp4 = spec.mxfp4_x;
  problem.precision = spec.precision;
  return can_serve(engine, problem, machine_up_to(engine.isa));
}

class Conformance {
 public:
  explicit Conformance(const Settings& settings)
      : settings_(settings), targets_(targets_of(settings)) {}

  // Cases take turns: each target is forced, with its plan varied; then half as many cases go to
  // the planner's candidates, and half as many through woq_linear as a user's would.
  bool passes(int64_t index) {
    Random random(settings_.seed << 32 | index);
    const auto count = static_cast<int64_t>(targets_.size());
    const Target& target = targets_[index % count];
    const int64_t turn = index / count % 4;
    const bool forced = turn % 2 == 0;
    Spec spec;
    do {
      spec = draw_spec(random, settings_.size);
    } while (forced && !may_serve(*target.engine, spec));
    if (settings_.threads != 0) spec.threads = static_cast<int>(settings_.threads);

    Machine machine = machine_up_to(target.engine->isa);
    machine.l1_bytes = random.pick({4, 32, 48}) * int64_t{1024};
    machine.l2_bytes = random.pick({16, 256, 2048}) * int64_t{1024};
    const bool as_user = turn == 1;
    Call call(spec);
    Runner runner(call, as_user ? host_machine() : machine);
    Plan plan = runner.default_plan();
    if (forced) {
      plan = vary_plan(random, runner.plan_for(*target.engine).value_or(plan));
      plan.fused_rows = target.path == kFused ? plan.mc : 0;
      if (target.path == kVertical) plan.order = kernel::LoopOrder::kVertical;
      if (target.path == kHorizontal) plan.order = kernel::LoopOrder::kHorizontal;
    } else if (!as_user) {
      plan = random.pick(runner.candidates());
    }
    if (!as_user) plan.threads = spec.threads;  // for a call this small, the planner would take 1

    const auto describe = [&] {
      std::cout << "case " << index << ": " << to_string(spec) << "\n  plan: " << to_string(plan)
                << "\n";
    };
    if (settings_.only_case >= 0) describe();
    as_user ? runner.run_public() : runner.run(plan);
    record(spec, plan);
    std::string error = find_error(call.y, Reference(call, folds_of(*plan.numerics.engine)));
    if (error.empty() && random.one_in(4)) error = find_changed_bits(call, runner, plan, random);
    if (error.empty() && random.one_in(8)) error = find_round_trip_error(call.weight, random);
    if (!error.empty()) {
      if (settings_.only_case < 0) describe();
      std::cout << "  WRONG: " << error << "\n";
    }
    return error.empty();
  }

  // Prints what ran. Returns whether every target did.
  bool report() {
    bool complete = true;
    for (const Target& target : targets_) {
      if (settings_.only_case < 0 && counts_[label(*target.engine)][target.path] == 0) {
        std::cout << "NOT RUN: " << label(*target.engine) << " " << kPathNames[target.path]
                  << "; ask for more cases\n";
        complete = false;
      }
    }
    for (const auto& [engine, counts] : counts_) {
      std::cout << "ran " << engine << ":";
      for (int path = 0; path < kPaths; ++path) {
        std::cout << " " << kPathNames[path] << "=" << counts[path];
      }
      std::cout << " threaded=" << counts[kPaths] << "\n";
    }
    return complete;
  }

 private:
  static std::string find_changed_bits(Call& call, Runner& runner, const Plan& plan,
                                       Random& random) {
    const std::vector<uint64_t> before = call.y.bits();
    Plan other = vary_plan(random, plan);
    other.threads = random.one_in(4) ? 2 : 1;
    runner.run(other);
    return call.y.bits() == before ? "" : "the bits change with the plan " + to_string(other);
  }

  static std::string find_round_trip_error(const Weight& weight, Random& random) {
    const Tensor bytes = pack_guarded(weight);
    const std::string error = find_unpack_error(weight, view_packed(bytes), random);
    return error.empty() ? find_dequantize_error(weight, view_packed(bytes), random) : error;
  }

  void record(const Spec& spec, const Plan& plan) {
    if (spec.m * spec.n * spec.k == 0) return;
    const Engine& engine = *plan.numerics.engine;
    Path path = plan.order == kernel::LoopOrder::kVertical ? kVertical : kHorizontal;
    if (std::min({spec.m, plan.m_chunk, int64_t{plan.mc}}) <= plan.fused_rows &&
        !engine.uses_tiles()) {
      path = kFused;
    }
    if (engine.folds_to_integers()) path = kFused;
    auto& counts = counts_[label(engine)];
    ++counts[path];
    if (plan.threads > 1) ++counts[kPaths];
  }

  Settings settings_;
  std::vector<Target> targets_;
  std::map<std::string, std::array<int64_t, kPaths + 1>> counts_;  // the last: with threads
};

bool conforms(const Settings& settings) {
  constexpr int kMostFailures = 5;
  if (settings.refuse_amx) install_small_signal_stack();
  name_the_case_on_a_crash();
  std::cout << std::unitbuf << describe_machine();
  Conformance conformance(settings);
  const int64_t first = std::max<int64_t>(settings.only_case, 0);
  const int64_t end = settings.only_case >= 0 ? first + 1 : settings.cases;
  int failures = 0;
  int64_t index = first;
  for (; index < end && failures < kMostFailures; ++index) {
    static_cast<void>(std::snprintf(last_words.data(), last_words.size(), "CRASHED in case %lld\n",
                                    static_cast<long long>(index)));
    try {
      if (!conformance.passes(index)) ++failures;
    } catch (const std::exception& error) {
      std::cout << "case " << index << " THREW: " << error.what() << "\n";
      ++failures;
    }
  }
  const bool passed = conformance.report() && failures == 0;
  std::cout << (passed ? "PASSED: " : "FAILED: ") << index - first << " cases, " << failures
            << " wrong (seed " << settings.seed << ", size " << settings.size << ")\n";
  return passed;
}

}  // namespace
}  // namespace woq::test

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments == std::vector<std::string>{"--help"}) {
      std::cout << woq::test::kUsage;
      return 0;
    }
    return woq::test::conforms(woq::test::parse(arguments)) ? 0 : 1;
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what() << "\n" << woq::test::kUsage;
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "FAILED: " << error.what() << "\n";
    return 1;
  }
}
