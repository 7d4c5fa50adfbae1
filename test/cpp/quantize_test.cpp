// quantize() through the C++ API. test/python/test_quantize.py holds it to its error bounds.
#include <woq/quantize.h>

#include <stdexcept>

#include "suite.h"

namespace woq::test {
namespace {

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

TEST(Quantize, TheDefaultGroupSizeIsThatOfThePythonManual) {
  const ConstMatrix weight(nullptr, DType::kFloat32, 2, 512);
  const std::pair<Format, int64_t> sizes[] = {
      {Format::kInt8, 0}, {Format::kFp8, 0},   {Format::kInt4, 128}, {Format::kInt3, 128},
      {Format::kNf4, 64}, {Format::kInt2, 64}, {Format::kMxfp4, 32}, {Format::kQ6_K, 16}};
  for (const auto& [format, size] : sizes) {
    EXPECT_EQ(describe_quantized(weight, format).group_size, size) << label(format);
  }
  QuantizeOptions by_row;
  by_row.group_size = 0;
  EXPECT_EQ(describe_quantized(weight, Format::kInt4, by_row).scales.cols, 1);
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
