// The model is only of use if it refuses what the CPU refuses, and computes what the CPU computes.
#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <cstring>
#include <functional>
#include <vector>

#include "model/machine.h"

namespace woq::model {
namespace {

using Config = std::array<uint8_t, 64>;
using Words = std::array<uint32_t, 256>;

Config with_tile(Config config, int tile, int rows, int bytes) {
  config[16 + 2 * tile] = bytes;
  config[48 + tile] = rows;
  return config;
}

// Tiles 0 to 2 are whole, and the others are not configured.
Config three_tiles() {
  Config config{1};
  for (int tile = 0; tile < 3; ++tile) config = with_tile(config, tile, 16, 64);
  return config;
}

Config with_byte(int at, int value) {
  Config config = three_tiles();
  config[at] = value;
  return config;
}

class ModelDeathTest : public testing::Test {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    permit_tile_data(true);
    ldtilecfg(three_tiles().data());
  }
  void TearDown() override { tilerelease(); }

  static void expect_fault(int signal, const char* why, const std::function<void()>& run) {
    EXPECT_EXIT(run(), testing::KilledBySignal(signal), why);
  }

  Words words_{};
};

TEST_F(ModelDeathTest, AnIllegalConfigurationIsAProtectionFault) {
  const std::pair<Config, const char*> cases[] = {
      {with_byte(0, 2), "palette"},
      {with_byte(15, 1), "reserved"},
      {with_tile(three_tiles(), 8, 1, 4), "reserved"},
      {with_tile(three_tiles(), 7, 17, 64), "too large"},
      {with_tile(three_tiles(), 7, 16, 68), "too large"},
      {with_tile(three_tiles(), 7, 0, 64), "only one"},
      {with_tile(three_tiles(), 7, 16, 0), "only one"}};
  for (const auto& [config, why] : cases) {
    expect_fault(SIGSEGV, why, [bytes = config] { ldtilecfg(bytes.data()); });
  }
}

TEST_F(ModelDeathTest, ATileNeedsConfigurationAndPermission) {
  expect_fault(SIGILL, "tile is not configured", [] { tilezero(3); });
  expect_fault(SIGILL, "tile is not configured", [&] { tilestored(3, words_.data(), 64); });
  expect_fault(SIGILL, "tiles are not configured", [&] {
    tilerelease();
    tileloadd(0, words_.data(), 64, false);
  });
  expect_fault(SIGILL, "permission", [] {
    permit_tile_data(false);
    ldtilecfg(three_tiles().data());
    tilezero(0);
  });
  expect_fault(SIGILL, "start row", [&] {
    ldtilecfg(with_byte(1, 16).data());
    tileloadd(0, words_.data(), 64, false);
  });
}

TEST_F(ModelDeathTest, AMultiplyNeedsThreeTilesThatFit) {
  expect_fault(SIGILL, "twice", [] { tdpbf16ps(0, 1, 1); });
  expect_fault(SIGILL, "twice", [] { tdpbssd(0, 0, 2); });
  const std::pair<Config, const char*> cases[] = {
      {with_tile(three_tiles(), 1, 16, 62), "multiple of 4"},
      {with_tile(three_tiles(), 1, 15, 64), "differ in rows"},
      {with_tile(three_tiles(), 2, 16, 60), "differ in width"},
      {with_tile(three_tiles(), 2, 8, 64), "does not match"}};
  for (const auto& [config, why] : cases) {
    ldtilecfg(config.data());
    expect_fault(SIGILL, why, [] { tdpbf16ps(0, 1, 2); });
  }
}

TEST_F(ModelDeathTest, MemoryIsTouchedInWholeRowsWithNoMask) {
  std::vector<std::byte> one_byte_short(16 * 64 - 1);
  EXPECT_DEATH(tileloadd(0, one_byte_short.data(), 64, false), "heap-buffer-overflow");
  EXPECT_DEATH(tilestored(0, one_byte_short.data(), 64), "heap-buffer-overflow");
  alignas(64) std::array<std::byte, 128> lines{};
  expect_fault(SIGSEGV, "not aligned", [&] { vmovdqa64(lines.data() + 32, words_.data()); });
}

using ModelTiles = ModelDeathTest;

TEST_F(ModelTiles, LoadingAConfigurationZeroesEveryTile) {
  words_.fill(1);
  tileloadd(0, words_.data(), 64, false);
  ldtilecfg(three_tiles().data());
  tilestored(0, words_.data(), 64);
  EXPECT_EQ(words_, Words{});
}

// C[0][0] after a multiply, given the first words of A's first row and of B's first column.
uint32_t first_sum(void (*multiply)(int, int, int), uint32_t c, std::array<uint32_t, 2> a,
                   std::array<uint32_t, 2> b) {
  Words tiles[3] = {{c}, {a[0], a[1]}, {b[0]}};
  tiles[2][16] = b[1];
  for (int tile = 0; tile < 3; ++tile) tileloadd(tile, tiles[tile].data(), 64, false);
  multiply(0, 1, 2);
  tilestored(0, tiles[0].data(), 64);
  return tiles[0][0];
}

TEST_F(ModelTiles, Bf16FlushesSubnormalsAndSumsEvenAndOddApart) {
  EXPECT_EQ(first_sum(tdpbf16ps, 0, {0x0040}, {0x7E80}), 0U);  // 2^-127 * 2^126
  EXPECT_EQ(first_sum(tdpbf16ps, 0, {0x0080}, {0x3F00}), 0U);  // 2^-126 * 0.5
  EXPECT_EQ(first_sum(tdpbf16ps, 1, {}, {}), 0U);
  // 2^30 + 1 - 2^30 + 1, which in the order of k would be 1.
  EXPECT_EQ(first_sum(tdpbf16ps, 0, {0x3F804E80, 0x3F80CE80}, {0x3F803F80, 0x3F803F80}),
            0x40000000U);
}

TEST_F(ModelTiles, Int8IsSignedOnBothSides) {
  EXPECT_EQ(first_sum(tdpbssd, 5, {0x80808080, 0x01}, {0x80808080, 0xFF}), 5U + 4 * 16384 - 1);
}

}  // namespace
}  // namespace woq::model
