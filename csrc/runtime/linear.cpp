#include "runtime/linear.h"

#include "base/refuse.h"
#include "host/host.h"
#include "plan/explain.h"
#include "plan/planner.h"

namespace woq {
namespace {

void run_mxfp4(const QuantizedWeight& x, const WeightView& weight, const Matrix& y,
               const Options& options) {
  const WeightView x_view(x);
  LinearJob linear({}, weight, y, options);
  linear.job.mxfp4_x = &x_view;
  run(linear.job);
}

std::string explain_view(const WeightView& weight, int64_t m, DType x_dtype, DType y_dtype,
                         const Options& options) {
  const Problem problem = problem_of(weight, m, x_dtype, y_dtype, options);
  return explain_plan(problem, host_machine(), make_plan(problem, host_machine()));
}

}  // namespace

LinearJob::LinearJob(const ConstMatrix& x, const WeightView& weight, const Matrix& y,
                     const Options& options) {
  layer.weights[0] = &weight;
  layer.biases[0] = options.bias;
  layer.y = y;
  job.x = x;
  job.layers = &layer;
  job.layer_count = 1;
  job.y_dtype = y.dtype;
  job.precision = options.precision;
  job.batch_invariant = options.batch_invariant;
  job.threads = options.threads;
}

Problem problem_of(const WeightView& weight, int64_t m, DType x_dtype, DType y_dtype,
                   const Options& options) {
  constexpr int64_t kMaxRows = int64_t{1} << 36;
  if (m < 0 || m > kMaxRows) refuse("m is ", m, "; it must be from 0 to ", kMaxRows);
  LinearJob linear({nullptr, x_dtype, 0, weight.k()}, weight, {nullptr, y_dtype, 0, weight.n()},
                   options);
  check_job(linear.job);
  linear.job.x.rows = m;
  return problem_of(linear.job);
}

void woq_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& y,
                const Options& options) {
  run(LinearJob(x, WeightView(weight), y, options).job);
}

void woq_linear(const ConstMatrix& x, const QuantizedWeight& weight, const Matrix& y,
                const Options& options) {
  run(LinearJob(x, WeightView(weight), y, options).job);
}

void woq_linear(const QuantizedWeight& x, const PackedWeight& weight, const Matrix& y,
                const Options& options) {
  run_mxfp4(x, WeightView(weight), y, options);
}

void woq_linear(const QuantizedWeight& x, const QuantizedWeight& weight, const Matrix& y,
                const Options& options) {
  run_mxfp4(x, WeightView(weight), y, options);
}

std::string explain(const PackedWeight& weight, int64_t m, DType x_dtype, DType y_dtype,
                    const Options& options) {
  return explain_view(WeightView(weight), m, x_dtype, y_dtype, options);
}

std::string explain(const QuantizedWeight& weight, int64_t m, DType x_dtype, DType y_dtype,
                    const Options& options) {
  return explain_view(WeightView(weight), m, x_dtype, y_dtype, options);
}

}  // namespace woq
