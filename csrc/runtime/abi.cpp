// Implements the C interface of generated kernels on top of run(Job).
#include "inductor/abi.h"

#include <woq/weight.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/refuse.h"
#include "host/host.h"
#include "plan/planner.h"
#include "runtime/aten_int4.h"
#include "runtime/run.h"
#include "tables.h"

namespace woq {
namespace {

ConstMatrix matrix_of(const WoqMatrix& m) {
  return {m.data, static_cast<DType>(m.dtype), m.rows, m.cols, m.row_stride, m.col_stride};
}

QuantizedWeight plain_of(const WoqLayout& layout, const WoqWeight& operands) {
  QuantizedWeight weight;
  weight.format = static_cast<Format>(layout.format);
  weight.codes = matrix_of(operands.codes);
  weight.scales = matrix_of(operands.scales);
  weight.zeros = matrix_of(operands.zeros);
  weight.offsets = matrix_of(operands.offsets);
  weight.g_idx = matrix_of(operands.g_idx);
  weight.group_size = layout.group_size;
  weight.in_features = layout.k;
  return weight;
}

// A store has N built in, so a weight of another shape would make it write out of bounds.
WeightView view_of(const WoqLayout& layout, int64_t n, const WoqWeight& operands) {
  const ConstMatrix packed = matrix_of(operands.packed);
  if (packed.present() && (packed.dtype != DType::kUInt8 || packed.col_stride != 1)) {
    refuse("packed must be contiguous uint8");
  }
  WeightView view = packed.present() ? WeightView(packed.data, static_cast<size_t>(packed.cols))
                                     : WeightView(plain_of(layout, operands));
  const Tag& tag = view.layout().tag;
  if (static_cast<int32_t>(tag.format) != layout.format || tag.n != n || tag.k != layout.k) {
    refuse("the weight is ", view.layout().format().name, " with N=", tag.n, " and K=", tag.k,
           "; the kernel was compiled for ", info_of(static_cast<Format>(layout.format)).name,
           " with N=", n, " and K=", layout.k);
  }
  if (layout.aten_order != 0 && !packed.present()) {
    use_aten_order(view, static_cast<AtenOrder>(layout.aten_order));
  }
  return view;
}

void call_store(void* context, const FinishedTile& tile) {
  const auto& layer = *static_cast<const WoqLayer*>(context);
  const WoqTile plain{
      {tile.values[0], tile.values[1]}, tile.ld, tile.row, tile.col, tile.rows, tile.cols};
  layer.store(layer.context, &plain);
}

// A Job, and what it points to.
class TranslatedJob {
 public:
  explicit TranslatedJob(const WoqJob& from) {
    job_.x = matrix_of(from.x);
    job_.y_dtype = static_cast<DType>(from.out_dtype);
    job_.precision = static_cast<Precision>(from.precision);
    job_.batch_invariant = from.batch_invariant != 0;
    weights_.reserve(size_t{2} * from.layer_count);  // the layers point into it
    layers_.reserve(from.layer_count);
    for (int i = 0; i < from.layer_count; ++i) add(from.layout, from.layers[i]);
    for (int i = 0; i < from.stage_count; ++i) {
      const auto* stages = static_cast<const kernel::MultiplyStages*>(from.stages[i]);
      if (stages != nullptr) stages_.push_back(stages);
    }
    job_.layers = layers_.data();
    job_.layer_count = from.layer_count;
    job_.generated = stages_.data();
    job_.generated_count = static_cast<int>(stages_.size());
  }

  const Job& job() const { return job_; }

 private:
  void add(const WoqLayout& layout, const WoqLayer& from) {
    Layer& layer = layers_.emplace_back();
    for (int i = 0; i < std::clamp(from.weight_count, 1, 2); ++i) {
      layer.weights[i] = &weights_.emplace_back(view_of(layout, from.n, from.weights[i]));
      layer.biases[i] = matrix_of(from.biases[i]);
    }
    if (from.store != nullptr) {
      layer.store = call_store;
      layer.context = const_cast<WoqLayer*>(&from);
    } else {
      layer.y = Matrix(from.y, job_.y_dtype, job_.x.rows, from.n);
    }
  }

  std::vector<WeightView> weights_;
  std::vector<Layer> layers_;
  std::vector<const kernel::MultiplyStages*> stages_;
  Job job_;
};

void run_job(const WoqJob& from) {
  if (from.layer_count < 1) return;
  const TranslatedJob translated(from);
  Job job = translated.job();
  // The list is made afresh, so the plan suits this machine even if the timing was on another.
  std::vector<Plan> plans;
  if (from.plan.candidate > 0 && from.plan.m == job.x.rows) {
    check_job(job);
    const Problem problem = problem_of(job);
    if (problem.threads == from.plan.threads) plans = candidate_plans(problem, host_machine());
    if (static_cast<size_t>(from.plan.candidate) < plans.size()) {
      job.plan = &plans[from.plan.candidate];
    }
  }
  run(job);
}

void dequantize_rows(const WoqLayout& layout, int64_t n, const WoqWeight& weight,
                     const WoqMatrix& rows, const WoqMatrix& out) {
  const bool is_packed = view_of(layout, n, weight).is_packed();
  if (out.rows == 0) return;
  const Matrix to(const_cast<void*>(out.data), static_cast<DType>(out.dtype), out.rows, out.cols,
                  out.row_stride, out.col_stride);
  if (is_packed) {
    const auto size = static_cast<size_t>(weight.packed.cols);
    dequantize(PackedWeight::view(weight.packed.data, size), to, matrix_of(rows));
  } else {
    dequantize(plain_of(layout, weight), to, matrix_of(rows));
  }
}

// Python never unloads a kernel, and a package has a directory of its own, so no entry dangles.
class StageDirectory {
 public:
  static StageDirectory& get() {
    static StageDirectory directory;
    return directory;
  }

  void publish(const char* name, const void* stages) {
    const std::scoped_lock lock(mutex_);
    tables_.emplace(name, stages);
  }

  const void* find(const char* name) {
    const std::scoped_lock lock(mutex_);
    const auto found = tables_.find(name);
    return found != tables_.end() ? found->second : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, const void*, std::less<>> tables_;
};

// No exception crosses the interface.
template <typename Fn>
auto reporting_to(char* error, const Fn& fn) noexcept -> decltype(fn()) {
  try {
    return fn();
  } catch (const std::exception& exception) {
    static_cast<void>(std::snprintf(error, WOQ_ABI_ERROR_BYTES, "woqgemm: %s", exception.what()));
  }
  return -1;
}

constexpr WoqRuntime kRuntime = {
    [](const WoqJob* job, char* error) {
      return reporting_to(error, [&] {
        run_job(*job);
        return 0;
      });
    },
    [](const WoqLayout* layout, int64_t n, const WoqWeight* weight, const WoqMatrix* rows,
       const WoqMatrix* out, char* error) {
      return reporting_to(error, [&] {
        dequantize_rows(*layout, n, *weight, *rows, *out);
        return 0;
      });
    },
    [](const char* name, const void* stages) { StageDirectory::get().publish(name, stages); },
    [](const char* name) { return StageDirectory::get().find(name); },
};

}  // namespace
}  // namespace woq

const WoqRuntime* woq_runtime(int32_t version) {
  return version == WOQ_ABI_VERSION ? &woq::kRuntime : nullptr;
}
