// woq_linear on a checked weight, with the choices that tests and tuners make for themselves.
#ifndef WOQ_RUNTIME_LINEAR_H_
#define WOQ_RUNTIME_LINEAR_H_

#include <woq/linear.h>

#include "runtime/run.h"

namespace woq {

// A job of one layer. Set job.machine, job.plan or job.mxfp4_x as needed, then run(job).
struct LinearJob {
  LinearJob(const ConstMatrix& x, const WeightView& weight, const Matrix& y,
            const Options& options);
  LinearJob(const LinearJob&) = delete;
  LinearJob& operator=(const LinearJob&) = delete;

  Layer layer;
  Job job;
};

// The problem that a call with m rows poses.
Problem problem_of(const WeightView& weight, int64_t m, DType x_dtype, DType y_dtype,
                   const Options& options);

}  // namespace woq

#endif  // WOQ_RUNTIME_LINEAR_H_
