// The operators through which the tuner and the compiler question the planner. Questions and
// answers are JSON; python/woqgemm/tuning/native.py is the only caller. None of it is public API.
#include <algorithm>
#include <cmath>
#include <iomanip>

#include "arguments.h"
#include "base/names.h"
#include "base/refuse.h"
#include "base/rounding.h"
#include "described_machine.h"
#include "host/host.h"
#include "host/tuning_file.h"
#include "plan/explain.h"
#include "plan/planner.h"
#include "plan/sharing.h"
#include "plan/simulation.h"
#include "plan/tuning_json.h"
#include "runtime/aten_int4.h"
#include "runtime/linear.h"
#include "tables.h"
#include "weight/validate.h"

namespace woq::ops {
namespace {

constexpr int kMostCpus = 4096;

Machine read_machine(const Json& json) {
  const std::string known =
      " isa target fast_bf16_dot cores threads_per_core efficiency_cores domains nodes l1_kib "
      "l2_kib l3_kib ";
  Machine machine;
  machine.isas = isas_up_to(isa_named("isa", text_member(json, "isa")));
  for (const auto& item : json.items()) {
    if (known.find(' ' + item.key() + ' ') == std::string::npos) {
      refuse("a machine has no ", std::quoted(item.key()), "; it has:", known);
    }
  }
  const auto count = [&](const char* name, int64_t least, int64_t most, int64_t otherwise) {
    return static_cast<int>(json.contains(name) ? integer_member(json, name, least, most)
                                                : otherwise);
  };
  if (json.contains("target")) machine.target = target_named("target", text_member(json, "target"));
  if (json.contains("fast_bf16_dot"))
    machine.target.fast_bf16_dot = flag_member(json, "fast_bf16_dot");
  const int cores = static_cast<int>(integer_member(json, "cores", 1, kMostCpus));
  machine.slow_cpus = count("efficiency_cores", 0, cores - 1, 0);
  machine.smt_siblings = (cores - machine.slow_cpus) * (count("threads_per_core", 1, 8, 1) - 1);
  machine.cpus = cores + machine.smt_siblings;
  machine.nodes = count("nodes", 1, cores, 1);
  machine.domains = count("domains", machine.nodes, cores, machine.nodes);
  machine.l1_bytes = int64_t{count("l1_kib", 16, 1 << 10, machine.l1_bytes >> 10)} << 10;
  machine.l2_bytes = int64_t{count("l2_kib", 128, 1 << 16, machine.l2_bytes >> 10)} << 10;
  machine.l3_bytes = int64_t{count("l3_kib", 0, 1 << 22, machine.l3_bytes >> 10)} << 10;
  return machine;
}

DType read_dtype(const Json& json, const char* name) {
  return static_cast<DType>(integer_member(json, name, 0, static_cast<int>(DType::kFloat16)));
}

Problem read_problem(const Json& json, const Machine& machine) {
  Problem problem;
  const int64_t k = integer_member(json, "k", 1, kMaxFeatures);
  const int64_t group_size = integer_member(json, "group_size", 0, kMaxFeatures);
  problem.m = integer_member(json, "m", 1, kMaxFeatures);
  problem.n = integer_member(json, "n", 1, kMaxFeatures);
  problem.format = format_named("format", text_member(json, "format"));
  problem.depth = round_up(k, info_of(problem.format).depth_unit());
  problem.has_zeros = flag_member(json, "zeros");
  problem.has_offsets = flag_member(json, "offsets") || info_of(problem.format).has_strip_offsets();
  problem.storage =
      static_cast<Storage>(integer_member(json, "storage", 0, static_cast<int>(Storage::kColumns)));
  check_sizes(problem.format, problem.n, k, group_size);
  problem.group_size = group_size < k ? group_size : 0;
  problem.x_dtype = read_dtype(json, "dtype");
  problem.y_dtype = read_dtype(json, "out_dtype");
  problem.precision = precision_named("precision", text_member(json, "precision"));
  problem.batch_invariant = flag_member(json, "batch_invariant");
  const auto threads = static_cast<int>(integer_member(json, "threads", 0, kMostCpus));
  problem.threads = threads != 0 ? threads : machine.cpus - machine.smt_siblings;
  return problem;
}

// The host with the peaks that the table has now, which may be newer than those it started with.
Machine untuned_host() {
  Machine machine = host_machine();
  const TuningFile file = read_tuning_file(tuning_path(), host_cpu_model());
  auto table = std::make_shared<TuningTable>();
  if (file.table != nullptr) table->peaks = file.table->peaks;
  machine.tuning = table;
  return machine;
}

Json describe_host() {
  std::vector<std::string> engines;
  for (const Engine& engine : kEngines) {
    if (host_machine().has(engine.isa)) engines.push_back(name_of(engine));
  }
  return {{"cpu", host_cpu_model()},
          {"cpus", host_machine().cpus},
          {"measured", host_machine().target.measured},
          {"path", tuning_path()},
          {"version", kTuningVersion},
          {"engines", engines}};
}

Json list_candidates(const Json& question) {
  const Machine machine = flag_member(question, "with_table") ? host_machine() : untuned_host();
  const Problem problem = read_problem(question, machine);
  const std::vector<Plan> plans = candidate_plans(problem, machine);
  Json list = Json::array();
  Json numbers = Json::array();
  for (const Plan& plan : plans) {
    // An engine with a third of the speed cannot win, and would take most of the time.
    const int rate = plan.numerics.engine->products_per_cycle;
    if (problem.m > 1 && 3 * rate < plans[0].numerics.engine->products_per_cycle) continue;
    list.push_back(write_choices(choices_of(plan)));
    numbers.push_back(&plan - plans.data());
  }
  return {{"threads", available_threads(problem, machine)},
          {"group_size", problem.group_size},
          {"plans", list},
          {"numbers", numbers}};
}

// Those that serve some M. No crossover is above 128 rows.
Json list_engines(Problem problem, const Machine& machine) {
  std::vector<std::string> engines;
  for (problem.m = 1; problem.m <= 1024; problem.m += problem.m < 128 ? 1 : problem.m) {
    const std::string name = name_of(*make_plan(problem, machine).numerics.engine);
    if (std::find(engines.begin(), engines.end(), name) == engines.end()) engines.push_back(name);
  }
  return {{"engines", engines}};
}

Json write_simulation(const Simulation& result) {
  return {{"cycles", std::llround(result.cycles)},
          {"balance", result.balance},
          {"domain_bytes", std::llround(result.domain_bytes)},
          {"remote_share", result.remote_share}};
}

Json answer(const Json& question) {
  const std::string& topic = text_member(question, "topic");
  if (topic == "host") return describe_host();
  if (topic == "candidates") return list_candidates(question);
  const Machine machine =
      question.contains("machine") ? read_machine(member(question, "machine")) : host_machine();
  const Problem problem = read_problem(question, machine);
  if (topic == "engines") return list_engines(problem, machine);
  const Plan plan = make_plan(problem, machine);
  if (topic == "explain") return {{"text", explain_plan(problem, machine, plan)}};
  Plan dealt_singly = plan;
  dealt_singly.domain_chunk = 1;
  return {{"plan", write_choices(choices_of(plan))},
          {"remapped", write_simulation(simulate(problem, machine, plan))},
          {"round_robin", write_simulation(simulate(problem, machine, dealt_singly))}};
}

// By the path that an entry of the table takes, so that what is timed is what will run.
Plan read_plan(const Json& question, const Problem& problem) {
  std::optional<Plan> plan =
      plan_from(read_choices(member(question, "plan")), problem, host_machine());
  if (!plan) refuse("the plan's engine may not serve this problem");
  plan->split_every_tile = flag_member(question, "split_every_tile");
  return *plan;
}

// The bytes of a packed weight; or codes and scales, then the zeros and offsets that it has.
WeightView view_weight(const Json& question, const Problem& asked, const Tensor* operands) {
  if (asked.storage == Storage::kPacked) return WeightView(view_packed(*operands));
  QuantizedWeight weight;
  weight.format = asked.format;
  weight.group_size = integer_member(question, "group_size", 0, kMaxFeatures);
  weight.in_features = integer_member(question, "k", 1, kMaxFeatures);
  weight.codes = view_matrix("codes", *operands++);
  weight.scales = view_matrix("scales", *operands++);
  if (asked.has_zeros) weight.zeros = view_matrix("zeros", *operands++);
  if (flag_member(question, "offsets")) weight.offsets = view_matrix("offsets", *operands);
  WeightView view(weight);
  const int64_t order = integer_member(question, "aten_order", 0, 3);
  if (order != 0) use_aten_order(view, static_cast<AtenOrder>(order));
  return view;
}

void ask_planner_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto question = Stack(values).take<std::string>();
  values[0] = torch::stable::detail::from(answer(parse_json(question)).dump());
}

// Multiplies x by each of the weights in turn.
void run_plan_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  Stack stack(values);
  const auto text = stack.take<std::string>();
  const auto operands = stack.take<std::vector<Tensor>>();
  const auto x = stack.take<Tensor>();
  const auto y = stack.take<Tensor>();
  const Json question = parse_json(text);
  const Problem asked = read_problem(question, host_machine());
  const size_t each = asked.storage == Storage::kPacked
                          ? 1
                          : 2 + size_t{asked.has_zeros} + size_t{flag_member(question, "offsets")};
  const ConstMatrix in = view_matrix("x", x);
  const ConstMatrix like = view_matrix("y", y);
  const Matrix out(y.mutable_data_ptr(), like.dtype, like.rows, like.cols, like.row_stride,
                   like.col_stride);
  Options options;
  options.precision = asked.precision;
  options.batch_invariant = asked.batch_invariant;
  options.threads = asked.threads;
  Plan plan;
  for (size_t first = 0; first + each <= operands.size(); first += each) {
    const WeightView weight = view_weight(question, asked, &operands[first]);
    LinearJob linear(in, weight, out, options);
    if (first == 0) plan = read_plan(question, problem_of(linear.job));
    linear.job.plan = &plan;
    run(linear.job);
  }
}

}  // namespace

Machine described_machine(const std::string& json) { return read_machine(Json::parse(json)); }

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_ask_planner", noting_refusals<ask_planner_kernel>);
  m.impl("_run_plan", noting_refusals<run_plan_kernel>);
}

}  // namespace woq::ops
