// quantize() through the C++ API. test/python/test_quantize.py holds it to its error bounds.
#include <woq/quantize.h>

#include <stdexcept>

#include "suite.h"

namespace woq::test {
namespace {

Weight quantized(const Tensor& values, Format format, bool symmetric = true) {
  QuantizeOptions options;
  options.group_size = 32;
  options.symmetric = symmetric;
  const QuantizedWeight shape = describe_quantized(values.view(), format, options);
  Weight weight;
  weight.format = format;
  weight.group_size = shape.group_size;
  weight.in_features = shape.in_features;
  weight.codes = Tensor::like(shape.codes);
  weight.scales = Tensor::like(shape.scales);
  weight.zeros = Tensor::like(shape.zeros);
  WeightBuffers out;
  out.codes = weight.codes.view();
  out.scales = weight.scales.view();
  out.zeros = weight.zeros.view();
  quantize(values.view(), format, out, options);
  return weight;
}

TEST(Quantize, ARowOfZerosStaysZero) {
  Tensor values(DType::kBFloat16, 2, 45);
  values.fill(0);
  const std::vector<double> zeros(90);
  for (const Format format : kLayout1Formats) {
    EXPECT_EQ(ReferenceWeight(quantized(values, format)).values, zeros) << label(format);
  }
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    EXPECT_EQ(ReferenceWeight(quantized(values, format, false)).values, zeros) << label(format);
  }
}

TEST(Quantize, ANonFiniteWeightIsAnErrorThatSaysWhere) {
  Tensor values(DType::kFloat16, 3, 45);
  for (const Format format : kLayout1Formats) {
    for (const double bad : {kNan, -kInf}) {
      values.fill(1);
      values.set(2, 44, bad);
      try {
        quantized(values, format);
        ADD_FAILURE() << label(format) << " took " << bad;
      } catch (const std::invalid_argument& error) {
        EXPECT_PRED_FORMAT2(testing::IsSubstring, "weight[2, 44]", error.what());
      }
    }
  }
}

}  // namespace
}  // namespace woq::test
