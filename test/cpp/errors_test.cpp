// Bad input is refused before anything is written, with a message that names what is wrong.
#include <stdexcept>

#include "suite.h"

namespace woq::test {
namespace {

// A number that no release has given a meaning.
template <typename Enum>
Enum unknown(int32_t number) {
  return read_as<Enum>(&number);
}

Spec valid_spec() {
  Spec spec = shaped(3, 4, 64);
  spec.weight.group_size = 32;
  spec.weight.zeros.extent = spec.weight.offsets.extent = Extent::kGroup;
  spec.weight.g_idx = GroupIndex::kInOrder;
  spec.bias.extent = Extent::kRow;
  return spec;
}

// The arguments of a valid call. Each test spoils one thing at a time.
struct Arguments {
  Call call{valid_spec()};
  ConstMatrix x = call.x.view();
  QuantizedWeight w = call.weight.view();
  Matrix y = call.y.view();
  Options options = call.options();
  Tensor out{DType::kFloat32, 4, 64};
};

using Action = std::function<void(Arguments&)>;

void expect_error(const char* words, const Action& action) {
  Arguments arguments;
  try {
    action(arguments);
    ADD_FAILURE() << "not refused: " << words;
  } catch (const std::invalid_argument& error) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error.what());
  }
  EXPECT_TRUE(arguments.call.y.is_poisoned() && arguments.out.is_poisoned()) << words;
}

void expect_bad_call(const char* words, const Action& spoil) {
  expect_error(words, [&](Arguments& a) {
    spoil(a);
    woq_linear(a.x, a.w, a.y, a.options);
  });
  expect_error(words, [&](Arguments& a) {
    spoil(a);
    woq_linear(a.x, pack(a.w), a.y, a.options);
  });
}

// Every function that takes a weight refuses it.
void expect_bad_weight(const char* words, const Action& spoil) {
  expect_bad_call(words, spoil);
  const Action uses[] = {
      [](Arguments& a) { validate(a.w); },
      [](Arguments& a) { packed_size(a.w); },
      [](Arguments& a) { dequantize(a.w, a.out.view()); },
      [](Arguments& a) { explain(a.w, 1, DType::kFloat32, DType::kFloat32); },
  };
  for (const Action& use : uses) {
    expect_error(words, [&](Arguments& a) {
      spoil(a);
      use(a);
    });
  }
}

#define SPOIL(...) [](Arguments& a) { __VA_ARGS__; }

TEST(Errors, TheUnspoiledCallIsAccepted) {
  const Arguments a;
  woq_linear(a.x, a.w, a.y, a.options);
  EXPECT_EQ(find_error(a.call.y, Reference(a.call)), "");
}

TEST(Errors, OfXAndY) {
  expect_bad_call("x has K=63 columns; the weight has K=64", SPOIL(a.x.cols = 63));
  expect_bad_call("x has dtype int8", SPOIL(a.x.dtype = DType::kInt8));
  expect_bad_call("x has dtype float64", SPOIL(a.x.dtype = DType::kFloat64));
  expect_bad_call("x has the unknown dtype 99", SPOIL(a.x.dtype = unknown<DType>(99)));
  expect_bad_call("x has shape [-1, 64]", SPOIL(a.x.rows = -1));
  expect_bad_call("x has shape [3, 64] but its data is null", SPOIL(a.x.data = nullptr));
  expect_bad_call("y has shape [2, 4]; M=3 and N=4 need [3, 4]", SPOIL(a.y.rows = 2));
  expect_bad_call("y has shape [3, 3]", SPOIL(a.y.cols = 3));
  expect_bad_call("y has dtype int32", SPOIL(a.y.dtype = DType::kInt32));
  expect_bad_call("y has the unknown dtype -1", SPOIL(a.y.dtype = unknown<DType>(-1)));
  expect_bad_call("y has shape [3, 4] but its data is null", SPOIL(a.y.data = nullptr));
  expect_bad_call("its elements overlap", SPOIL(a.y.row_stride = 0));
  expect_bad_call("its elements overlap", SPOIL(a.y.row_stride = 3));
  expect_bad_call("y overlaps x", SPOIL(a.y.data = a.call.x.data() + 2));
  expect_bad_call("y overlaps bias", SPOIL(a.options.bias.data = a.y.data));
}

TEST(Errors, OfOptions) {
  expect_bad_call("bias has shape [1, 3]; the weight has N=4", SPOIL(a.options.bias.cols = 3));
  expect_bad_call("bias has shape [2, 4]", SPOIL(a.options.bias.rows = 2));
  expect_bad_call("bias has dtype int32", SPOIL(a.options.bias.dtype = DType::kInt32));
  expect_bad_call("bias has shape [1, 4] but its data", SPOIL(a.options.bias.data = nullptr));
  expect_bad_call("precision is 5", SPOIL(a.options.precision = unknown<Precision>(5)));
  expect_bad_call("precision is -1", SPOIL(a.options.precision = unknown<Precision>(-1)));
  expect_bad_call("threads is -2", SPOIL(a.options.threads = -2));
  expect_error("threads is -2", SPOIL(pack(a.w, -2)));
  expect_error("threads is -2", SPOIL(dequantize(a.w, a.out.view(), {}, -2)));
  expect_error("m is -1", SPOIL(explain(a.w, -1, DType::kFloat32, DType::kFloat32)));
  expect_error("x has dtype int8", SPOIL(explain(a.w, 1, DType::kInt8, DType::kFloat32)));
}

TEST(Errors, OfCodesAndGroups) {
  expect_bad_weight("format is 77", SPOIL(a.w.format = unknown<Format>(77)));
  expect_bad_weight("format is -1", SPOIL(a.w.format = unknown<Format>(-1)));
  expect_bad_weight("codes has dtype uint8; int8 needs int8",
                    SPOIL(a.w.codes.dtype = DType::kUInt8));
  expect_bad_weight("codes has dtype int8; int4 needs uint8", SPOIL(a.w.format = Format::kInt4));
  expect_bad_weight("codes has shape [4, 64] but its data", SPOIL(a.w.codes.data = nullptr));
  expect_bad_weight("in_features is 63", SPOIL(a.w.in_features = 63));
  expect_bad_weight("in_features is 65", SPOIL(a.w.in_features = 65));
  expect_bad_weight("in_features is -2", SPOIL(a.w.in_features = -2));
  expect_bad_weight("group_size is 24; it must be a positive multiple of 16",
                    SPOIL(a.w.group_size = 24));
  expect_bad_weight("group_size is -16", SPOIL(a.w.group_size = -16));
}

TEST(Errors, OfParameters) {
  expect_bad_weight("scales has shape [4, 2]; K=64 with group_size=16 needs [4, 4]",
                    SPOIL(a.w.group_size = 16));
  expect_bad_weight("scales has shape [4, 2]; K=64 with no group_size", SPOIL(a.w.group_size = 0));
  expect_bad_weight("scales has shape [0, 0]", SPOIL(a.w.scales = {}));
  expect_bad_weight("scales has shape [1, 2]", SPOIL(a.w.scales.rows = 1));
  expect_bad_weight("scales has dtype int32", SPOIL(a.w.scales.dtype = DType::kInt32));
  expect_bad_weight("zeros has shape [3, 2]", SPOIL(a.w.zeros.rows = 3));
  expect_bad_weight("zeros has the unknown dtype 9", SPOIL(a.w.zeros.dtype = unknown<DType>(9)));
  expect_bad_weight("offsets has shape [4, 3]", SPOIL(a.w.offsets.cols = 3));
  expect_bad_weight("offsets has dtype int8", SPOIL(a.w.offsets.dtype = DType::kInt8));
}

void as_4_bits(QuantizedWeight& weight, Format format) {
  weight.format = format;
  weight.codes.dtype = DType::kUInt8;
  weight.codes.cols /= 2;
}

TEST(Errors, OfWhatAFormatDoesNotHave) {
  expect_bad_weight("nf4 has no zero points", SPOIL(as_4_bits(a.w, Format::kNf4)));
  expect_bad_weight("mxfp4 needs E8M0 bytes", SPOIL(as_4_bits(a.w, Format::kMxfp4)));
  expect_bad_weight("mxfp4 has no zero points",
                    SPOIL(as_4_bits(a.w, Format::kMxfp4), a.w.scales.dtype = DType::kUInt8));
  expect_bad_weight("group_size is 64; mxfp4 has groups of 32",
                    SPOIL(as_4_bits(a.w, Format::kMxfp4), a.w.group_size = 64));
  expect_bad_weight("in_features is 62",
                    SPOIL(as_4_bits(a.w, Format::kInt4), a.w.in_features = 62));
  expect_error("a quantized x must be mxfp4", SPOIL(woq_linear(a.w, a.w, a.y)));
  expect_error("an mxfp4 x has only codes and scales", [](Arguments& a) {
    QuantizedWeight x = a.w;
    as_4_bits(x, Format::kMxfp4);
    x.scales.dtype = DType::kUInt8;
    x.zeros = {};
    woq_linear(x, a.w, a.y);
  });
}

TEST(Errors, OfGIdx) {
  expect_bad_weight("g_idx has dtype float32", SPOIL(a.w.g_idx.dtype = DType::kFloat32));
  expect_bad_weight("g_idx has shape [1, 63]; K=64 needs [1, 64]", SPOIL(a.w.g_idx.cols = 63));
  expect_bad_weight("g_idx[5] is 2", SPOIL(a.call.weight.g_idx.set(0, 5, 2)));
  expect_bad_weight("g_idx[5] is -1", SPOIL(a.call.weight.g_idx.set(0, 5, -1)));
  expect_bad_weight("group 1 more members than group_size=32",
                    SPOIL(a.call.weight.g_idx.set(0, 5, 1)));
  expect_bad_weight("g_idx needs a group_size",
                    SPOIL(a.w.group_size = 0, a.w.scales.cols = 1, a.w.zeros = a.w.offsets = {}));
}

TEST(Errors, OfSizesPastTheLimits) {
  expect_bad_weight("16777216", SPOIL(a.w.codes.rows = kMaxFeatures + 1));
  expect_bad_weight("16777216", SPOIL(a.w.codes.cols = kMaxFeatures + 1, a.w.in_features = -1));
  expect_bad_weight("16777216", SPOIL(as_4_bits(a.w, Format::kInt4), a.w.codes.cols = kMaxFeatures,
                                      a.w.in_features = -1));
  expect_bad_weight("group_size is 9223372036854775792", SPOIL(a.w.group_size = INT64_MAX - 15));
  expect_bad_weight("overflow", SPOIL(a.w.codes.rows = a.w.codes.cols = INT64_MAX));
  expect_bad_weight("overflow", SPOIL(a.w.codes.row_stride = INT64_MAX / 2));
  expect_bad_weight("overflow", SPOIL(a.w.scales.col_stride = INT64_MIN));
  expect_bad_call("overflow", SPOIL(a.x.row_stride = INT64_MIN));
  expect_bad_call("overflow", SPOIL(a.x.rows = a.y.rows = INT64_MAX));
  expect_bad_call("overflow", SPOIL(a.y.col_stride = INT64_MAX));
  expect_error("m is 9223372036854775807",
               SPOIL(explain(a.w, INT64_MAX, DType::kFloat32, DType::kFloat32)));
}

void dequantize_rows(Arguments& a, DType dtype, int32_t second) {
  const int32_t rows[] = {0, second, 0, 0};
  dequantize(a.w, a.out.view(), {rows, dtype, 1, 4});
}

TEST(Errors, OfOutputBuffers) {
  expect_error("the buffer has 100 bytes", SPOIL(pack_into(a.w, a.out.data(), 100)));
  expect_error("the buffer has 0 bytes", SPOIL(pack_into(a.w, nullptr, packed_size(a.w))));
  expect_error("out has shape [3, 4]; it must be [4, 64]", SPOIL(dequantize(a.w, a.y)));
  expect_error("out has dtype int32", SPOIL(dequantize(a.w, {a.out.data(), DType::kInt32, 4, 64})));
  expect_error("rows[1] is 4; the weight has 4 rows", SPOIL(dequantize_rows(a, DType::kInt32, 4)));
  expect_error("rows[1] is -1", SPOIL(dequantize_rows(a, DType::kInt32, -1)));
  expect_error("rows is float32", SPOIL(dequantize_rows(a, DType::kFloat32, 0)));
  expect_error("this weight unpacks to int8 [4, 64]", SPOIL(unpack(pack(a.w), {})));
  expect_error("scales is float32 [0, 0]", [](Arguments& a) {
    WeightBuffers buffers;
    buffers.codes = {a.out.data(), DType::kInt8, 4, 64};
    unpack(pack(a.w), buffers);
  });
}

}  // namespace
}  // namespace woq::test
