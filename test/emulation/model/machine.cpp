// This file is optimized and not instrumented. It reaches the caller's memory only through memcpy,
// which AddressSanitizer checks wherever it is called.
#include "model/machine.h"

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace woq::model {

Observer* observer = nullptr;

namespace {

constexpr int kTiles = 8;
constexpr int kRows = 16;
constexpr int kWords = 16;

struct Config {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(Config) == 64);

struct Tile {
  uint32_t words[kRows][kWords];
};

struct TileUnit {
  Config config;
  Tile tiles[kTiles];
};

thread_local TileUnit unit{};
std::atomic<bool> tile_data_permitted{false};

// A general-protection fault is SIGSEGV, and an invalid opcode SIGILL.
void fault_if(bool condition, int signal, const char* why) {
  if (!condition) return;
  static_cast<void>(std::fprintf(stderr, "the modelled CPU faults: %s\n", why));
  static_cast<void>(std::signal(signal, SIG_DFL));
  static_cast<void>(std::raise(signal));
  std::abort();
}

// A size that the compiler cannot see keeps this a call.
void copy(void* to, const void* from, volatile size_t bytes) { std::memcpy(to, from, bytes); }

int rows_of(int tile) { return unit.config.rows[tile]; }
int bytes_of(int tile) { return unit.config.row_bytes[tile]; }

Tile& use(int tile) {
  fault_if(unit.config.palette == 0, SIGILL, "the tiles are not configured");
  fault_if(tile < 0 || tile >= kTiles || rows_of(tile) == 0, SIGILL, "the tile is not configured");
  fault_if(!tile_data_permitted, SIGILL, "the process has no permission for tile data");
  return unit.tiles[tile];
}

Tile& use_words(int tile) {
  Tile& data = use(tile);
  fault_if(bytes_of(tile) % 4 != 0, SIGILL, "the tile's width is no multiple of 4");
  return data;
}

// Gives the row at which a load or a store starts.
int take_start_row(int tile) {
  const int row = unit.config.start_row;
  fault_if(row >= rows_of(tile), SIGILL, "the start row is past the tile");
  unit.config.start_row = 0;
  return row;
}

template <typename Row>
void multiply(int c, int a, int b, Row multiply_row) {
  fault_if(c == a || c == b || a == b, SIGILL, "a multiply names one tile twice");
  Tile& sums = use_words(c);
  const Tile& left = use_words(a);
  const Tile& right = use_words(b);
  fault_if(rows_of(c) != rows_of(a), SIGILL, "C and A differ in rows");
  fault_if(bytes_of(c) != bytes_of(b), SIGILL, "C and B differ in width");
  fault_if(bytes_of(a) / 4 != rows_of(b), SIGILL, "A's width does not match B's rows");
  report(Event::kMultiply);
  for (int m = 0; m < rows_of(c); ++m) {
    multiply_row(sums.words[m], left.words[m], right, rows_of(b));
    for (int n = bytes_of(c) / 4; n < kWords; ++n) sums.words[m][n] = 0;
  }
  unit.config.start_row = 0;
}

uint32_t bits_of(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

// A subnormal becomes a zero of its sign.
float flushed(uint32_t bits) {
  bits = (bits & 0x7F800000U) != 0 ? bits : bits & 0x80000000U;
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

float flushed(float value) { return flushed(bits_of(value)); }

}  // namespace

void permit_tile_data(bool permitted) { tile_data_permitted = permitted; }

void ldtilecfg(const void* config) {
  Config wanted{};
  copy(&wanted, config, sizeof(wanted));
  report(Event::kConfigure);
  fault_if(wanted.palette > 1, SIGSEGV, "there is no such palette");
  unit = {};
  if (wanted.palette == 0) return;
  for (const uint8_t byte : wanted.reserved) fault_if(byte != 0, SIGSEGV, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = wanted.rows[tile];
    const int bytes = wanted.row_bytes[tile];
    fault_if(tile >= kTiles && (rows != 0 || bytes != 0), SIGSEGV, "a reserved byte is set");
    fault_if(rows > kRows || bytes > 4 * kWords, SIGSEGV, "a tile is too large");
    fault_if((rows == 0) != (bytes == 0), SIGSEGV, "a tile has only one of rows and width");
  }
  unit.config = wanted;
}

void sttilecfg(void* config) { copy(config, &unit.config, sizeof(Config)); }

void tilerelease() { unit = {}; }

void tilezero(int tile) {
  use(tile) = {};
  unit.config.start_row = 0;
}

void tileloadd(int tile, const void* from, int64_t stride, bool streaming) {
  Tile& data = use_words(tile);
  for (int row = take_start_row(tile); row < rows_of(tile); ++row) {
    const std::byte* line = static_cast<const std::byte*>(from) + row * stride;
    report(streaming ? Event::kTileStream : Event::kTileLoad, line, bytes_of(tile));
    copy(data.words[row], line, bytes_of(tile));
  }
}

void tilestored(int tile, void* to, int64_t stride) {
  const Tile& data = use_words(tile);
  for (int row = take_start_row(tile); row < rows_of(tile); ++row) {
    std::byte* line = static_cast<std::byte*>(to) + row * stride;
    report(Event::kTileStore, line, bytes_of(tile));
    copy(line, data.words[row], bytes_of(tile));
  }
}

// Even and odd k are summed apart.
void tdpbf16ps(int c, int a, int b) {
  multiply(c, a, b, [](uint32_t* sums, const uint32_t* left, const Tile& right, int pairs) {
    float even[kWords] = {};
    float odd[kWords] = {};
    for (int k = 0; k < pairs; ++k) {
      const float first = flushed(left[k] << 16);
      const float second = flushed(left[k] & 0xFFFF0000U);
      for (int n = 0; n < kWords; ++n) {
        even[n] = flushed(std::fma(first, flushed(right.words[k][n] << 16), even[n]));
        odd[n] = flushed(std::fma(second, flushed(right.words[k][n] & 0xFFFF0000U), odd[n]));
      }
    }
    for (int n = 0; n < kWords; ++n) {
      sums[n] = bits_of(flushed(flushed(sums[n]) + flushed(even[n] + odd[n])));
    }
  });
}

void tdpbssd(int c, int a, int b) {
  multiply(c, a, b, [](uint32_t* sums, const uint32_t* left, const Tile& right, int quads) {
    const auto byte = [](uint32_t word, int i) {
      return static_cast<int32_t>(word << 8 * i) >> 24;
    };
    for (int k = 0; k < quads; ++k) {
      for (int i = 0; i < 4; ++i) {
        const int32_t x = byte(left[k], i);
        for (int n = 0; n < kWords; ++n) sums[n] += x * byte(right.words[k][n], i);
      }
    }
  });
}

void vmovdqa64(void* to, const void* line) {
  fault_if(reinterpret_cast<uintptr_t>(to) % 64 != 0, SIGSEGV, "an aligned store is not aligned");
  report(Event::kOperandStore, to, 64);
  copy(to, line, 64);
}

}  // namespace woq::model
