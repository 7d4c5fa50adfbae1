#include "runtime/job.h"

#include <algorithm>

#include "base/parallel.h"
#include "weight/check.h"

namespace woq {
namespace {

int64_t check_x(const Job& job) {
  if (job.mxfp4_x != nullptr) {
    const WeightView& x = *job.mxfp4_x;
    if (x.layout().tag.format != Format::kMxfp4) {
      refuse("x is quantized to ", x.layout().format().name, "; a quantized x must be mxfp4");
    }
    if (x.is_reordered() || x.layout().has(kOffsets)) {
      refuse("x has offsets or g_idx; an mxfp4 x has only codes and scales");
    }
  } else {
    check_view("x", job.x);
    check_activation_type("x", job.x.dtype);
  }
  const int64_t rows = job.mxfp4_x != nullptr ? job.mxfp4_x->n() : job.x.rows;
  for (int64_t i = 0; job.row_index != nullptr && i < job.index_count; ++i) {
    if (job.row_index[i] < 0 || job.row_index[i] >= rows) {
      refuse("row_index[", i, "] is ", job.row_index[i], "; x has ", rows, " rows");
    }
  }
  return job.mxfp4_x != nullptr ? job.mxfp4_x->k() : job.x.cols;
}

void check_bias(const ConstMatrix& bias, int64_t n) {
  check_view("bias", bias);
  if (!is_float(bias.dtype)) {
    refuse("bias has dtype ", name_of(bias.dtype), "; it must be a floating-point type");
  }
  if (bias.rows != 1 || bias.cols != n) {
    refuse("bias has shape ", shape_of(bias), "; the weight has N=", n, ", which needs [1, ", n,
           "]");
  }
}

void check_y(const Job& job, const Layer& layer) {
  const int64_t rows = job.row_end(layer) - layer.row_begin;
  const int64_t n = layer.weights[0]->n();
  check_output("y", layer.y);
  check_activation_type("y", layer.y.dtype);
  if (layer.y.rows != rows || layer.y.cols != n) {
    refuse("y has shape ", shape_of(layer.y), "; M=", rows, " and N=", n, " need [", rows, ", ", n,
           "]");
  }
  const auto keep_apart = [&](const char* name, const ConstMatrix& input) {
    if (ranges_meet(layer.y, input)) refuse("y overlaps ", name, "; it needs memory of its own");
  };
  keep_apart("x", job.x);
  keep_apart("bias", layer.biases[0]);
  const WeightView& weight = *layer.weights[0];
  if (weight.is_packed()) {
    keep_apart("the weight", {weight.panel(0) - weight.layout().first_panel, DType::kUInt8, 1,
                              weight.layout().bytes});
  } else if (weight.gather_override == nullptr) {
    keep_apart("codes", weight.plain().codes);
    for (const auto parameter : kParameterOf) keep_apart("the weight", weight.plain().*parameter);
  }
  if (layer.weights[1] != nullptr) refuse("a pair of weights needs a store function, not y");
}

void check_layer(const Job& job, const Layer& layer, int64_t k) {
  for (int i = 0; i < layer.weight_count(); ++i) {
    const WeightView& weight = *layer.weights[i];
    if (weight.k() != k) refuse("x has K=", k, " columns; the weight has K=", weight.k());
    if (weight.n() != layer.weights[0]->n()) {
      refuse("a pair of weights has N=", layer.weights[0]->n(), " and N=", weight.n(),
             "; it needs one");
    }
    if (layer.biases[i].present()) check_bias(layer.biases[i], weight.n());
  }
  if (layer.row_begin < 0 || layer.row_begin > job.row_end(layer) ||
      job.row_end(layer) > job.rows()) {
    refuse("a layer takes rows ", layer.row_begin, " to ", layer.row_end, " of ", job.rows());
  }
  if (layer.store == nullptr) check_y(job, layer);
}

Storage storage_of(const WeightView& weight) {
  if (weight.is_packed()) return Storage::kPacked;
  const ConstMatrix& codes = weight.plain().codes;
  return codes.row_stride == 1 && codes.col_stride != 1 ? Storage::kColumns : Storage::kRows;
}

}  // namespace

void check_job(const Job& job) {
  if (job.precision < Precision::kAuto || job.precision > Precision::kBf16) {
    refuse("precision is ", static_cast<int>(job.precision), ", which this release does not know");
  }
  const int64_t k = check_x(job);
  for (int i = 0; i < job.layer_count; ++i) check_layer(job, job.layers[i], k);
  check_activation_type("y", job.y_dtype);
}

bool shares_x(const Job& job) {
  for (const Layer* layer = job.layers; layer != job.layers + job.layer_count; ++layer) {
    const WeightView& first = *job.layers[0].weights[0];
    for (int i = 0; i < layer->weight_count(); ++i) {
      const WeightView& weight = *layer->weights[i];
      if (&weight != &first &&
          (weight.layout().tag.format != first.layout().tag.format ||
           weight.layout().varying_group_size() != first.layout().varying_group_size() ||
           weight.is_reordered() || first.is_reordered())) {
        return false;
      }
    }
  }
  return true;
}

Problem problem_of(const Job& job) {
  const Layout& first = job.layers[0].weights[0]->layout();
  Problem problem;
  problem.depth = first.depth;
  problem.format = first.tag.format;
  problem.group_size = first.varying_group_size();
  problem.reordered = first.tag.reordered != 0;
  problem.x_is_mxfp4 = job.mxfp4_x != nullptr;
  problem.x_dtype = problem.x_is_mxfp4 ? DType::kBFloat16 : job.x.dtype;  // which holds it exactly
  problem.y_dtype = job.y_dtype;
  problem.precision = job.precision;
  problem.batch_invariant = job.batch_invariant;
  problem.threads = usable_threads(job.threads);
  int64_t all_rows = 0;
  int64_t busy_layers = 0;
  for (const Layer* layer = job.layers; layer != job.layers + job.layer_count; ++layer) {
    const int64_t rows = job.row_end(*layer) - layer->row_begin;
    all_rows += rows;
    busy_layers += rows > 0 ? 1 : 0;
    problem.m = std::max(problem.m, rows);
    if (rows > 0 || job.layer_count == 1) problem.n += layer->weights[0]->n();
    for (int i = 0; i < layer->weight_count(); ++i) {
      const WeightView& weight = *layer->weights[i];
      problem.has_zeros |= weight.layout().has(kZeros);
      problem.has_offsets |= weight.layout().needs_offsets();
      problem.storage = std::max(problem.storage, storage_of(weight));
    }
  }
  if (busy_layers != 0) problem.mean_shortfall = problem.m - all_rows / busy_layers;
  return problem;
}

}  // namespace woq
