// The packed layout: round trips, buffers from earlier releases, and damaged ones.
#include <fstream>
#include <iterator>
#include <stdexcept>

#include "suite.h"
#include "support/draw.h"
#include "support/packed_bytes.h"
#include "support/round_trip.h"

namespace woq::test {
namespace {

Bytes bytes_of_packed(const PackedWeight& packed) {
  const auto* data = static_cast<const char*>(packed.data());
  return {data, data + packed.size()};
}

TEST(Packing, GivesBackWhatWentIn) {
  Random random(1);
  for (int trial = 0; trial < 800; ++trial) {
    Spec spec = draw_spec(random, 20000);
    spec.weight = draw_weight(random, static_cast<Format>(trial % kFormatCount), spec.k);
    spec.m = 0;
    const Call call(spec);
    const Tensor bytes = pack_guarded(call.weight, {}, spec.threads);
    ASSERT_EQ(find_unpack_error(call.weight, view_packed(bytes), random), "") << to_string(spec);
    ASSERT_EQ(find_dequantize_error(call.weight, view_packed(bytes), random), "")
        << to_string(spec);
  }
}

TEST(Packing, TheBytesDependOnNeitherStridesNorThreadsNorWhatTheBufferHeld) {
  for (Spec spec : variants_of(shaped(0, 600, 78))) {
    if (!spec.packed || spec.precision != Precision::kAuto) continue;
    const Call dense(spec);
    Bytes expected(packed_size(dense.weight.view()), 0);
    pack_into(dense.weight.view(), expected.data(), expected.size(), 1);
    for (const int step : {1, 3}) {
      spec.weight.codes.transposed = true;
      spec.weight.codes.step = spec.weight.scales.placement.step = step;
      const Tensor strided = pack_guarded(Call(spec).weight, {}, 3);
      EXPECT_TRUE(bytes_of_packed(view_packed(strided)) == expected) << to_string(spec);
    }
  }
}

TEST(Packing, ACopyOutlivesTheOriginalAndItsSource) {
  const Call call(shaped(2, 20, 64));
  const PackedWeight copy = [&] {
    Call source(call.spec);
    const std::vector<PackedWeight> original{pack(source.weight.view())};
    source.weight.codes.poison();
    return original[0];
  }();
  woq_linear(call.x.view(), copy, call.y.view());
  EXPECT_EQ(find_error(call.y, Reference(call)), "");
}

// The weights in golden/. Exported programs hold such bytes, so neither they nor this may change.
// Between them they have two panels, an odd K, a short group, and every kind of parameter.
Call golden_call(Format format) {
  Spec spec = shaped(3, 18, 41);
  spec.y_dtype = DType::kFloat32;
  spec.weight.format = format;
  spec.weight.group_size = 32;
  if (format == Format::kInt8) {
    spec.weight.scales = {Extent::kRow, DType::kBFloat16, {}};
    spec.weight.zeros = {Extent::kGroup, DType::kInt8, {}};
  } else if (format == Format::kInt4) {
    spec.weight.scales.dtype = DType::kFloat16;
    spec.weight.zeros = {Extent::kGroup, DType::kUInt8, {}};
    spec.weight.g_idx = GroupIndex::kInOrder;
  } else if (format == Format::kNf4) {
    spec.weight.offsets = {Extent::kRow, DType::kFloat64, {}};
  }
  Call call(spec);
  const auto pattern = [](int64_t modulus, double low, double unit) {
    return [=](int64_t i, int64_t j) {
      return low + unit * static_cast<double>((i * 37 + j * 11) % modulus);
    };
  };
  Weight& weight = call.weight;
  weight.codes.generate(pattern(256, 0, 1));
  for (int64_t n = 0; format != Format::kInt8 && n < spec.n; ++n) weight.set_code(n, spec.k, 0);
  weight.scales.generate(format == Format::kMxfp4 ? pattern(9, 120, 1) : pattern(9, 0.25, 0.125));
  weight.zeros.generate(pattern(16, 0, 1));
  weight.offsets.generate(pattern(5, -1, 0.5));
  weight.g_idx.generate(pattern(2, 0, 1));
  return call;
}

Bytes golden_bytes(Format format) {
  std::ifstream file(std::string(WOQ_GOLDEN_DIR "/") + label(format) + ".v1.bin", std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(GoldenBuffers, Version1StillOpens) {
  Random random(1);
  for (const Format format : kLayout1Formats) {
    const Bytes bytes = golden_bytes(format);
    const PackedWeight packed = PackedWeight::view(bytes.data(), bytes.size());
    const Call call = golden_call(format);
    woq_linear(call.x.view(), packed, call.y.view());
    EXPECT_EQ(find_error(call.y, Reference(call)), "") << label(format);
    EXPECT_EQ(find_unpack_error(call.weight, packed, random), "") << label(format);
    EXPECT_EQ(find_dequantize_error(call.weight, packed, random), "") << label(format);
  }
}

TEST(GoldenBuffers, AreWhatThisCpuPacks) {
  for (const Format format : kLayout1Formats) {
    const Bytes packed = bytes_of_packed(pack(golden_call(format).weight.view()));
    EXPECT_TRUE(packed == golden_bytes(format)) << label(format);
  }
}

TEST(DamagedBuffers, EveryFlippedBitOfTheTagIsRefused) {
  for (const Format format : kLayout1Formats) {
    const Bytes sound = golden_bytes(format);
    ASSERT_EQ(try_to_use(sound), "");
    for (int bit = 0; bit < 8 * kTagBytes; ++bit) {
      Bytes bytes = sound;
      bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
      ASSERT_NE(try_to_use(bytes), "") << label(format) << ", bit " << bit;
    }
  }
}

TEST(DamagedBuffers, TheErrorSaysWhatIsWrong) {
  const auto expect = [](const char* words, const std::function<void(Bytes&)>& damage) {
    Bytes bytes = golden_bytes(Format::kInt4);
    damage(bytes);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, try_to_use(bytes));
  };
  expect("has 0 bytes, too few", [](Bytes& bytes) { bytes.clear(); });
  expect("has 63 bytes, too few", [](Bytes& bytes) { bytes.resize(63); });
  expect("its tag needs", [](Bytes& bytes) { bytes.pop_back(); });
  expect("its tag needs", [](Bytes& bytes) { bytes.push_back(0); });
  expect("not made by pack()", [](Bytes& bytes) { bytes.assign(1000, 'x'); });
  expect("layout version 3", [](Bytes& bytes) { bytes[4] = 3; });
  expect("checksum", [](Bytes& bytes) { ++bytes[8]; });
  EXPECT_THROW(PackedWeight::view(nullptr, 1000), std::invalid_argument);
}

TEST(DamagedBuffers, WithARightChecksumTheyAreRefusedOrReadWithinBounds) {
  Random random(1);
  int accepted = 0;
  constexpr int kTrials = 10000;
  std::vector<Bytes> sound;
  for (const Format format : kLayout1Formats) sound.push_back(golden_bytes(format));
  while (sound.size() < 64) {
    const Weight weight(draw_spec(random, 20000).weight, 18, 41, random);
    sound.push_back(bytes_of_packed(pack(weight.view(), 1)));
  }
  for (int trial = 0; trial < kTrials; ++trial) {
    Bytes bytes = random.pick(sound);
    do {
      const int64_t end = random.one_in(3) ? static_cast<int64_t>(bytes.size()) : kTagBytes - 8;
      const int64_t at = random.between(8, end - 1);
      const int64_t byte = random.one_in(2) ? random.between(-1, 9) : random.between(0, 255);
      bytes[at] = static_cast<char>(byte);
    } while (random.one_in(2));
    reseal(bytes);
    if (try_to_use(bytes).empty()) ++accepted;
  }
  // Both outcomes are common, so the damage reaches past the checks.
  EXPECT_GT(accepted, kTrials / 10);
  EXPECT_LT(accepted, kTrials * 9 / 10);
}

}  // namespace
}  // namespace woq::test
