// Loops over parts of the library that have no public entry point. The caller holds the clock.
#include <woq/linear.h>

#include <vector>

#include "base/parallel.h"
#include "host/host.h"
#include "plan/planner.h"
#include "plan/schedule.h"
#include "runtime/plan_cache.h"

// Sums `extent` rows of `count` values, of which each thread takes a share.
extern "C" WOQ_API void woq_shim_reduce(const float* rows, int extent, int64_t count, void* out,
                                        bool to_bf16, int threads) {
  const woq::kernel::DataStages& stages = woq::data_stages(woq::host_machine());
  woq::run_team(threads, threads, [&](woq::Teammate self) {
    const woq::Span mine = woq::share_of(count, self.index, self.team_size);
    const float* parts[woq::kMaxSegments];
    for (int j = 0; j < extent; ++j) parts[j] = rows + j * count + mine.begin;
    stages.reduce(parts, nullptr, extent, mine.size(),
                  static_cast<std::byte*>(out) + mine.begin * (to_bf16 ? 2 : 4),
                  to_bf16 ? woq::DType::kBFloat16 : woq::DType::kFloat32);
  });
}

// Plans an int8 layer of size x size, as a call does or else afresh. Returns a sum of the plans.
extern "C" WOQ_API int64_t woq_shim_plan(int64_t size, bool afresh, int64_t calls) {
  woq::Problem problem;
  problem.m = 1;
  problem.n = problem.depth = size;
  problem.x_dtype = problem.y_dtype = woq::DType::kBFloat16;
  problem.threads = woq::usable_threads(0);
  int64_t sum = 0;
  for (int64_t call = 0; call < calls; ++call) {
    sum += (afresh ? woq::make_plan(problem, woq::host_machine()) : woq::host_plan(problem)).nc;
  }
  return sum;
}

// Calls woq_linear on one row and an int8 layer of size x size.
extern "C" WOQ_API void woq_shim_call(int64_t size, int64_t calls) {
  const std::vector<int8_t> codes(size * size, 1);
  const std::vector<uint16_t> x(size, 0x3F80);
  std::vector<uint16_t> y(size);
  const float scale = 1;
  woq::QuantizedWeight weight;
  weight.codes = {codes.data(), woq::DType::kInt8, size, size};
  weight.scales = {&scale, woq::DType::kFloat32, 1, 1};
  const woq::PackedWeight packed = woq::pack(weight);
  for (int64_t call = 0; call < calls; ++call) {
    woq::woq_linear({x.data(), woq::DType::kBFloat16, 1, size}, packed,
                    {y.data(), woq::DType::kBFloat16, 1, size});
  }
}
