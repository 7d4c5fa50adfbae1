// The step that multiplies x by quantized weights.
#ifndef WOQ_PROGRAM_PRODUCT_H_
#define WOQ_PROGRAM_PRODUCT_H_

#include <vector>

#include "program/program.h"
#include "runtime/job.h"

namespace woq::program {

// It keeps its memory from one step to the next.
class ProductRunner {
 public:
  void run_step(const ProductStep& step, const int64_t* arguments, const Stages& stages,
                int threads);

 private:
  std::vector<WeightView> weights_;
  std::vector<Layer> layers_;
};

}  // namespace woq::program

#endif  // WOQ_PROGRAM_PRODUCT_H_
