// <woq/woq.h>. installed_package.cmake compiles it as C.
#include <gtest/gtest.h>
#include <woq/woq.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <regex>

#include "support/reference.h"

namespace woq::test {
namespace {

woq_matrix c_view(const Tensor& tensor) {
  const Matrix& m = tensor.view();
  return {m.data, static_cast<int32_t>(m.dtype), m.rows, m.cols, m.row_stride, m.col_stride};
}

woq_weight c_view(const Weight& weight) {
  return {sizeof(woq_weight),   static_cast<int32_t>(weight.format),
          c_view(weight.codes), c_view(weight.scales),
          c_view(weight.zeros), c_view(weight.offsets),
          c_view(weight.g_idx), weight.group_size,
          weight.in_features};
}

struct Packed {
  ~Packed() { woq_packed_free(handle); }
  woq_packed* handle = nullptr;
};

// The enumerators of a header, as "enumeration.name" with no prefixes, case or underscores.
std::map<std::string, int> enumerators(const std::string& header) {
  const std::regex title(R"(^enum (?:class |woq_)(\w+))");
  const std::regex item(R"(^  (?:k|WOQ_(?:FORMAT_|PRECISION_|ACTIVATION_)?)(\w+) = (\d+))");
  std::map<std::string, int> found;
  std::ifstream file(WOQ_HEADERS "/" + header);
  std::string enumeration;
  std::smatch match;
  for (std::string line; std::getline(file, line);) {
    if (line == "};") enumeration.clear();
    if (std::regex_search(line, match, title)) enumeration = match[1];
    if (enumeration.empty() || !std::regex_search(line, match, item)) continue;
    std::string name = enumeration + "." + match.str(1);
    name.erase(std::remove(name.begin(), name.end(), '_'), name.end());
    for (char& c : name) c = static_cast<char>(std::tolower(c));
    found[name] = std::stoi(match[2]);
  }
  return found;
}

TEST(CInterface, ItsEnumerationsAreThoseOfCpp) {
  std::map<std::string, int> cpp = enumerators("types.h");
  cpp.merge(enumerators("linear.h"));
  EXPECT_EQ(cpp.at("format.q80"), WOQ_FORMAT_Q8_0);
  EXPECT_EQ(enumerators("woq.h"), cpp);
}

TEST(CInterface, EachFormatIsPackedStoredMultipliedAndDequantized) {
  for (int format = 0; format < kFormatCount; ++format) {
    Spec spec;
    spec.m = 3;
    spec.n = 21;
    spec.k = 255;
    spec.weight.format = static_cast<Format>(format);
    spec.bias.extent = Extent::kRow;
    spec.x_placement.transposed = true;
    spec.precision = Precision::kExact;
    if (format == WOQ_FORMAT_INT4) {
      spec.weight.group_size = 32;
      spec.weight.zeros.extent = spec.weight.offsets.extent = Extent::kGroup;
      spec.weight.g_idx = GroupIndex::kShuffled;
    }
    SCOPED_TRACE(to_string(spec));
    Call call(spec);
    const woq_weight weight = c_view(call.weight);
    woq_error error;
    Packed owned, borrowed;
    const void* data = nullptr;
    size_t size = 0;
    int64_t n = 0, k = 0;
    ASSERT_EQ(woq_pack(&weight, 0, &owned.handle, &error), WOQ_OK) << error.text;
    ASSERT_EQ(woq_packed_bytes(owned.handle, &data, &size, &error), WOQ_OK);
    ASSERT_EQ(woq_packed_view(data, size, &borrowed.handle, &error), WOQ_OK);
    ASSERT_EQ(woq_packed_shape(borrowed.handle, &n, &k, &error), WOQ_OK);
    EXPECT_EQ(std::pair(n, k), std::pair(spec.n, spec.k));

    woq_multiply_options options{};
    options.struct_size = sizeof(options);
    options.bias = c_view(call.bias);
    options.precision = WOQ_PRECISION_EXACT;
    const woq_matrix x = c_view(call.x), y = c_view(call.y);
    ASSERT_EQ(woq_multiply(&x, borrowed.handle, &y, &options, &error), WOQ_OK) << error.text;
    EXPECT_EQ(find_error(call.y, Reference(call)), "");

    const Tensor values(DType::kFloat32, n, k);
    const woq_matrix dense{values.data(), WOQ_FLOAT32, n, k, 0, 0};
    ASSERT_EQ(woq_dequantize(borrowed.handle, &dense, nullptr, 0, &error), WOQ_OK) << error.text;
    ReferenceWeight reference(call.weight);
    for (double& bound : reference.sizes) bound *= 0x1p-22;
    EXPECT_EQ(find_error(values, reference.values, reference.sizes), "");
  }
}

TEST(CInterface, QuantizingTakesTheOptionsOrTheDefaults) {
  Tensor values(DType::kFloat32, 3, 256);
  values.generate(
      [](int64_t row, int64_t col) { return std::sin(static_cast<double>(row * 7 + col)); });
  const woq_matrix weight = c_view(values);
  const auto quantized = [&](int format, const woq_quantize_options* options, double bound) {
    Packed packed;
    const void* data = nullptr;
    size_t size = 0;
    const Tensor back(DType::kFloat32, 3, 256);
    const woq_matrix out = c_view(back);
    EXPECT_EQ(woq_quantize(&weight, format, options, &packed.handle, nullptr), WOQ_OK);
    EXPECT_EQ(woq_dequantize(packed.handle, &out, nullptr, 0, nullptr), WOQ_OK);
    for (int i = 0; i < 3 * 256; ++i) {
      EXPECT_NEAR(back.get(i / 256, i % 256), values.get(i / 256, i % 256), bound);
    }
    EXPECT_EQ(woq_packed_bytes(packed.handle, &data, &size, nullptr), WOQ_OK);
    return PackedWeight::view(data, size).describe();
  };
  // Each bound is a step of the format's grid over [-1, 1].
  EXPECT_EQ(quantized(WOQ_FORMAT_INT4, nullptr, 1.0 / 7).group_size, 128);
  EXPECT_EQ(quantized(WOQ_FORMAT_Q8_0, nullptr, 1.0 / 127).format, Format::kQ8_0);
  const woq_quantize_options options{sizeof(options), 32, 1, 1};
  const QuantizedWeight chosen = quantized(WOQ_FORMAT_INT4, &options, 1.0 / 7);
  EXPECT_EQ(chosen.group_size, 32);
  EXPECT_TRUE(chosen.zeros.present());
}

TEST(CInterface, EachFailureIsAStatusAndAText) {
  float values[16] = {}, results[1] = {};
  const woq_matrix x{values, WOQ_FLOAT32, 1, 16, 0, 0}, y{results, WOQ_FLOAT32, 1, 1, 0, 0};
  woq_error error;
  const auto expect = [&](woq_status status, const char* part) {
    EXPECT_EQ(status, WOQ_INVALID_ARGUMENT) << part;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, part, error.text);
  };
  Packed packed;
  ASSERT_EQ(woq_quantize(&x, WOQ_FORMAT_INT8, nullptr, &packed.handle, &error), WOQ_OK);
  woq_packed* failed = packed.handle;
  expect(woq_quantize(&x, 99, nullptr, &failed, &error), "format is 99");
  EXPECT_EQ(failed, nullptr);
  expect(woq_quantize(&x, 0, nullptr, nullptr, &error), "out is NULL");
  expect(woq_pack(nullptr, 0, &failed, &error), "weight is NULL");
  expect(woq_packed_view(values, sizeof(values), &failed, &error), "packed");
  expect(woq_packed_view(nullptr, 4096, &failed, &error), "packed");
  expect(woq_multiply(&x, nullptr, &y, nullptr, &error), "weight is NULL");
  expect(woq_multiply(&x, packed.handle, nullptr, nullptr, &error), "y is NULL");
  EXPECT_EQ(woq_multiply(&y, packed.handle, &x, nullptr, nullptr), WOQ_INVALID_ARGUMENT);

  // As a program that was built against a later release has it.
  struct {
    woq_multiply_options options;
    int64_t added;
  } later{};
  expect(woq_multiply(&x, packed.handle, &y, &later.options, &error), "struct_size is 0");
  later.options.struct_size = sizeof(later);
  EXPECT_EQ(woq_multiply(&x, packed.handle, &y, &later.options, &error), WOQ_OK);
  later.added = 1;
  expect(woq_multiply(&x, packed.handle, &y, &later.options, &error), "does not know");
}

}  // namespace
}  // namespace woq::test
