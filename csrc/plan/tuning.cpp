#include "plan/tuning.h"

#include <algorithm>
#include <limits>

#include "base/json.h"
#include "base/names.h"
#include "base/refuse.h"
#include "base/rounding.h"
#include "plan/blocking.h"
#include "plan/numerics.h"
#include "plan/sharing.h"

namespace woq {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int32_t kMaxKc = 8192;

TuningTable::Key read_key(const Json& entry) {
  return {entry["threads"].integer(1, kLargest),
          format_named("format", entry["format"].text()),
          entry["group_size"].integer(0, kMaxFeatures),
          entry["m"].integer(1, kLargest),
          entry["n"].integer(1, kMaxFeatures),
          round_up(entry["k"].integer(1, kMaxFeatures), kernel::kStep),
          &engine_named("default_engine", entry["default_engine"].text())};
}

}  // namespace

bool operator==(const Choices& a, const Choices& b) {
  const auto fields = [](const Choices& c) {
    return std::tie(c.engine, c.mc, c.nc, c.kc, c.fused, c.order, c.split_k, c.threads,
                    c.domain_chunk, c.prefetch);
  };
  return fields(a) == fields(b);
}

Choices choices_of(const Plan& plan) {
  return {plan.numerics.engine,       plan.mc,      plan.nc,      plan.kc,
          plan.mc <= plan.fused_rows, plan.order,   plan.split_k, plan.threads,
          plan.domain_chunk,          plan.prefetch};
}

bool is_in_range(const Choices& choices) {
  const auto fits = [](int32_t size, int32_t unit, int32_t most) {
    return size >= unit && size <= most && size % unit == 0;
  };
  return fits(choices.mc, 1, kMaxTileSide) && fits(choices.nc, kernel::kPanel, kMaxTileSide) &&
         fits(choices.kc, kernel::kMaxBlock, kMaxKc) && choices.threads >= 1 &&
         choices.domain_chunk >= 0;
}

std::optional<Plan> plan_from(const Choices& choices, const Problem& problem,
                              const Machine& machine) {
  if (!is_in_range(choices) || !can_serve(*choices.engine, problem, machine)) return std::nullopt;
  Plan plan = block_for_caches(problem, numerics_for(problem, *choices.engine), machine);
  plan.mc = choices.mc;
  plan.nc = choices.nc;
  plan.kc = choices.kc;
  plan.fused_rows = choices.fused ? plan.mc : std::min(plan.fused_rows, plan.mc - 1);
  plan.order = choices.order;
  plan.split_k = choices.split_k;
  plan.threads = std::min(choices.threads, available_threads(problem, machine));
  plan.domain_chunk = choices.domain_chunk;
  if (choices.prefetch != 0) plan.prefetch = choices.prefetch;
  plan.tuned = true;
  return plan;
}

Choices read_choices(const Json& plan) {
  const auto size = [&](const char* name) {
    return static_cast<int32_t>(plan[name].integer(0, kLargest));
  };
  const Choices choices{&engine_named("engine", plan["engine"].text()),
                        size("mc"),
                        size("nc"),
                        size("kc"),
                        plan["fused"].flag(),
                        order_named("order", plan["order"].text()),
                        plan["split_k"].flag(),
                        size("threads"),
                        size("domain_chunk"),
                        plan.find("prefetch") != nullptr ? size("prefetch") : 0};
  if (!is_in_range(choices)) refuse("the plan ", write_choices(choices), " is out of range");
  return choices;
}

std::string write_choices(const Choices& choices) {
  const auto flag = [](bool value) { return value ? "true" : "false"; };
  using std::to_string;  // a stream would group digits as the global locale does
  return R"({"engine": )" + quote(name_of(*choices.engine)) + R"(, "mc": )" +
         to_string(choices.mc) + R"(, "nc": )" + to_string(choices.nc) + R"(, "kc": )" +
         to_string(choices.kc) + R"(, "fused": )" + flag(choices.fused) + R"(, "order": )" +
         quote(name_of(choices.order)) + R"(, "split_k": )" + flag(choices.split_k) +
         R"(, "threads": )" + to_string(choices.threads) + R"(, "domain_chunk": )" +
         to_string(choices.domain_chunk) + R"(, "prefetch": )" + to_string(choices.prefetch) + "}";
}

const Choices* TuningTable::find(const Problem& problem, int threads,
                                 const Engine& default_engine) const {
  if (problem.storage != Storage::kPacked) return nullptr;
  const auto found = plans.find({threads, problem.format, problem.group_size, problem.m, problem.n,
                                 problem.depth, &default_engine});
  return found != plans.end() ? &found->second : nullptr;
}

double TuningTable::peak_of(const Engine& engine) const {
  const auto found = peaks.find(&engine);
  return found != peaks.end() ? found->second : 0;
}

TuningTable parse_tuning_table(std::string_view text, std::string_view cpu) {
  const Json root = Json::parse(text);
  if (const int64_t version = root["version"].integer(0, kLargest); version != kTuningVersion) {
    refuse("it has version ", version, "; this release reads version ", kTuningVersion);
  }
  TuningTable table;
  const auto read_each = [&](const char* list, auto read) {
    for (const Json& entry : root[list].items()) {
      try {
        if (entry["cpu"].text() == cpu) read(entry);
      } catch (const std::invalid_argument& error) {
        if (table.complaint.empty()) table.complaint = error.what();
      }
    }
  };
  read_each("plans", [&](const Json& entry) {
    const Choices choices = read_choices(entry["plan"]);
    table.plans.insert_or_assign(read_key(entry), choices);
  });
  read_each("peaks", [&](const Json& entry) {
    const auto peak = static_cast<double>(entry["mflops"].integer(1, kLargest));
    table.peaks[&engine_named("engine", entry["engine"].text())] = peak;
  });
  return table;
}

}  // namespace woq
