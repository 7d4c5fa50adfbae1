// A second oracle, by other authors: oneDNN's fp32 GEMM on the dequantized weight.
#include <oneapi/dnnl/dnnl.h>

#include "suite.h"

namespace woq::test {
namespace {

using OneDnn = IsaTest;
WOQ_FOR_EACH_ISA(OneDnn);

TEST_P(OneDnn, AgreesOnTheDequantizedWeight) {
  for (Spec base : {shaped(1, 100, 1100), shaped(37, 70, 300)}) {
    base.weight.group_size = 64;
    base.weight.zeros.extent = Extent::kGroup;
    for (const Spec& spec : variants_of(base)) {
      Call call(spec);
      std::vector<float> w(spec.n * spec.k);
      dequantize(call.weight.view(), {w.data(), DType::kFloat32, spec.n, spec.k});
      std::vector<float> x(spec.m * spec.k);
      for (int64_t i = 0; i < spec.m * spec.k; ++i) {
        x[i] = static_cast<float>(call.x.get(i / spec.k, i % spec.k));
      }
      std::vector<float> y(spec.m * spec.n);
      ASSERT_EQ(dnnl_sgemm('N', 'T', spec.m, spec.n, spec.k, 1, x.data(), spec.k, w.data(), spec.k,
                           0, y.data(), spec.n),
                dnnl_success);

      // Each of the two may be as far from the truth as its precision allows.
      std::vector<double> bounds = Reference(call).bounds;
      call.spec.precision = Precision::kExact;
      const std::vector<double> theirs = Reference(call).bounds;
      call.spec.precision = spec.precision;
      for (size_t i = 0; i < bounds.size(); ++i) bounds[i] += theirs[i];
      expect_each(call, [&] { return find_error(call.y, {y.begin(), y.end()}, bounds); });
    }
  }
}

}  // namespace
}  // namespace woq::test
