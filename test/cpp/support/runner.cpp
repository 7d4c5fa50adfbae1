#include "support/runner.h"

#include <iterator>
#include <sstream>

#include "host/host.h"
#include "plan/blocking.h"
#include "plan/numerics.h"
#include "plan/planner.h"
#include "tables.h"

namespace woq::test {
namespace {

Tensor pack_if_wanted(const Call& call) {
  if (!call.spec.packed) return {};
  Placement placement;
  placement.at_start = call.spec.weight.codes.at_start;
  placement.gap = call.spec.weight.codes.gap;
  return pack_guarded(call.weight, placement);
}

}  // namespace

std::vector<Isa> usable_isas() {
  std::vector<Isa> isas;
  for (size_t i = 0; i < std::size(kIsaNames); ++i) {
    if (host_machine().has(static_cast<Isa>(i))) isas.push_back(static_cast<Isa>(i));
  }
  return isas;
}

std::vector<const Engine*> engines_of(Isa isa) {
  std::vector<const Engine*> engines;
  for (const Engine& engine : kEngines) {
    if (engine.isa == isa) engines.push_back(&engine);
  }
  return engines;
}

Machine machine_up_to(Isa isa) {
  Machine machine = host_machine();
  machine.isas &= isas_up_to(isa);
  machine.cpus = 64;
  return machine;
}

std::string label(const Engine& engine) {
  return std::string(name_of(engine.isa)) + "_" + name_of(engine.arithmetic);
}

Tensor pack_guarded(const Weight& weight, const Placement& placement, int threads) {
  const size_t size = packed_size(weight.view());
  Tensor bytes(DType::kUInt8, 1, static_cast<int64_t>(size), placement);
  pack_into(weight.view(), bytes.data(), size, threads);
  return bytes;
}

Runner::Runner(Call& call, const Machine& machine)
    : call_(call),
      machine_(machine),
      packed_(pack_if_wanted(call)),
      weight_(call.spec.packed ? WeightView(view_packed(packed_)) : WeightView(call.weight.view())),
      linear_(call.x.view(), weight_, call.y.view(), call.options()) {
  if (call.spec.mxfp4_x) linear_.job.mxfp4_x = &mxfp4_x_.emplace(call.mxfp4_x.view());
  linear_.job.machine = &machine_;
  problem_ = problem_of(linear_.job);
}

Plan Runner::default_plan() const { return make_plan(problem_, machine_); }

std::vector<Plan> Runner::candidates() const { return candidate_plans(problem_, machine_); }

std::optional<Plan> Runner::plan_for(const Engine& engine) const {
  if (!can_serve(engine, problem_, machine_)) return std::nullopt;
  return block_for_caches(problem_, numerics_for(problem_, engine), machine_);
}

void Runner::run(const Plan& plan) {
  call_.y.poison();
  Job job = linear_.job;
  job.plan = &plan;
  woq::run(job);
}

void Runner::run_public() {
  call_.y.poison();
  const auto with = [this](const auto& weight) {
    if (call_.spec.mxfp4_x) {
      woq_linear(call_.mxfp4_x.view(), weight, call_.y.view(), call_.options());
    } else {
      woq_linear(call_.x.view(), weight, call_.y.view(), call_.options());
    }
  };
  call_.spec.packed ? with(view_packed(packed_)) : with(call_.weight.view());
}

std::string to_string(const Plan& plan) {
  std::ostringstream out;
  out << label(*plan.numerics.engine) << " strip=" << plan.numerics.strip
      << " segments=" << plan.numerics.segments << " m_chunk=" << plan.m_chunk << " mc=" << plan.mc
      << " nc=" << plan.nc << " kc=" << plan.kc << " fused_rows=" << plan.fused_rows
      << (plan.order == kernel::LoopOrder::kVertical ? " vertical" : " horizontal")
      << (plan.streams ? " streams" : "") << (plan.split_k ? " split_k" : "")
      << " threads=" << plan.threads;
  return out.str();
}

}  // namespace woq::test
