// Checks the emulator's AMX: arithmetic against scalar references, faults, and the tile state that
// Linux keeps for each thread.
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <random>
#include <thread>

#include "scalar.h"

namespace {

struct Config {
  uint8_t palette = 0;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};

  bool operator==(const Config& other) const { return std::memcmp(this, &other, 64) == 0; }
};

using Tile = std::array<std::array<uint32_t, 16>, 16>;

// Tiles 0, 1 and 2 are C [m, n], A [m, k] and B [k, n], counted in 32-bit elements.
Config product_config(int m, int n, int k) {
  Config config;
  config.palette = 1;
  config.rows[0] = config.rows[1] = m;
  config.rows[2] = k;
  config.row_bytes[0] = config.row_bytes[2] = 4 * n;
  config.row_bytes[1] = 4 * k;
  return config;
}

void configure(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }

Config current_config() {
  Config config;
  config.palette = 0xff;
  asm volatile("sttilecfg %0" : "+m"(config));
  return config;
}

template <int kTile>
void load(const Tile& tile) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(&tile), "r"(64L), "i"(kTile) : "memory");
}

// Stores over `tile`, so that what the store leaves alone can be seen.
template <int kTile>
Tile stored(Tile tile = {}) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(&tile), "r"(64L), "i"(kTile) : "memory");
  return tile;
}

Tile draw(uint32_t seed, bool moderate_floats = false) {
  std::mt19937 random(seed);
  Tile tile;
  for (auto& row : tile) {
    for (uint32_t& bits : row) {
      bits = moderate_floats ? (random() & 0x87ff87ff) | 0x40004000 : random();
    }
  }
  return tile;
}

// `element(c, a, b, i, j, k)` is the new C[i][j].
template <typename Element>
void check_product(const char* name, void (*multiply)(), bool floats, Element element) {
  bool same = true;
  uint32_t seed = 0;
  for (const auto& [m, n, k] : {std::array{16, 16, 16}, {1, 16, 16}, {5, 3, 7}, {16, 1, 1}}) {
    const Tile a = draw(++seed, floats);
    const Tile b = draw(++seed, floats);
    const Tile c = draw(++seed, floats);
    configure(product_config(m, n, k));
    load<0>(c);
    load<1>(a);
    load<2>(b);
    multiply();
    Tile expected = a;
    for (int i = 0; i < m; ++i) {
      for (int j = 0; j < n; ++j) expected[i][j] = element(c, a, b, i, j, k);
    }
    same = same && stored<0>(a) == expected;
  }
  report(name, same);
}

template <typename A, typename B>
uint32_t byte_product(const Tile& c, const Tile& a, const Tile& b, int i, int j, int k) {
  uint32_t sum = c[i][j];
  for (int p = 0; p < k; ++p) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum += static_cast<A>(a[i][p] >> shift) * static_cast<B>(b[p][j] >> shift);
    }
  }
  return sum;
}

uint32_t bf16_product(const Tile& c, const Tile& a, const Tile& b, int i, int j, int k) {
  float even = 0;
  float odd = 0;
  for (int p = 0; p < k; ++p) {
    even = std::fma(widen_bf16(a[i][p]), widen_bf16(b[p][j]), even);
    odd = std::fma(widen_bf16(a[i][p] >> 16), widen_bf16(b[p][j] >> 16), odd);
  }
  return bits_as<uint32_t>(bits_as<float>(c[i][j]) + (even + odd));
}

void multiply_bf16() { asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0"); }

void check_products() {
  check_product("tdpbf16ps", multiply_bf16, true, bf16_product);
  check_product(
      "tdpbssd", [] { asm volatile("tdpbssd %tmm2, %tmm1, %tmm0"); }, false,
      byte_product<int8_t, int8_t>);
  check_product(
      "tdpbsud", [] { asm volatile("tdpbsud %tmm2, %tmm1, %tmm0"); }, false,
      byte_product<int8_t, uint8_t>);
  check_product(
      "tdpbusd", [] { asm volatile("tdpbusd %tmm2, %tmm1, %tmm0"); }, false,
      byte_product<uint8_t, int8_t>);

  Tile denormal{};
  Tile huge{};
  denormal[0][0] = 0x0040;
  huge[0][0] = 0x7e80;
  configure(product_config(1, 1, 1));
  load<1>(denormal);
  load<2>(huge);
  multiply_bf16();
  report("tdpbf16ps takes denormals for zero", stored<0>() == Tile{});
}

void check_moves() {
  const Config full = product_config(16, 16, 16);
  const Tile data = draw(1);
  configure(product_config(5, 3, 7));
  report("sttilecfg gives what ldtilecfg took", current_config() == product_config(5, 3, 7));

  configure(full);
  asm volatile("tileloaddt1 (%0,%1), %%tmm1" : : "r"(&data[15]), "r"(-64L) : "memory");
  report("tileloaddt1 with a negative stride", stored<1>()[3] == data[12]);
  load<0>(data);
  report("tileloadd, tilestored", stored<0>() == data);
  asm volatile("tilezero %tmm0");
  report("tilezero", stored<0>(data) == Tile{});
  configure(full);
  report("ldtilecfg zeroes the tiles", stored<1>(data) == Tile{});
  asm volatile("tilerelease");
  report("tilerelease", current_config() == Config{});
}

void check_fault(const char* name, int signal, void (*action)()) {
  const pid_t child = fork();
  if (child == 0) {
    action();
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  report(name, WIFSIGNALED(status) && WTERMSIG(status) == signal);
}

void check_faults() {
  check_fault("SIGILL for a tile that is not configured", SIGILL, [] {
    configure(product_config(16, 16, 16));
    load<3>(Tile{});
  });
  check_fault("SIGILL for shapes that do not multiply", SIGILL, [] {
    Config config = product_config(16, 16, 16);
    config.rows[2] = 15;
    configure(config);
    multiply_bf16();
  });
  check_fault("SIGSEGV for 17 rows", SIGSEGV, [] { configure(product_config(17, 16, 16)); });
}

bool keeps_its_tiles(int rows, uint32_t seed) {
  Config config = product_config(16, 16, 16);
  config.rows[7] = rows;
  config.row_bytes[7] = 64;
  const Tile data = draw(seed);
  configure(config);
  load<0>(data);
  load<7>(data);
  bool kept = true;
  for (int turn = 0; turn < 20; ++turn) {
    if (turn % 2 == 0) usleep(100);
    sched_yield();
    kept = kept && current_config() == config && stored<0>() == data &&
           stored<7>()[rows - 1] == data[rows - 1];
  }
  return kept;
}

void check_context_switches() {
  bool theirs = false;
  std::thread other([&theirs] { theirs = keeps_its_tiles(11, 2); });
  const bool ours = keeps_its_tiles(16, 3);
  other.join();
  report("each thread keeps its tiles across context switches", ours && theirs);
}

}  // namespace

int main() {
  check_fault("SIGILL without permission", SIGILL, [] {
    configure(product_config(16, 16, 16));
    load<0>(Tile{});
  });
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  report("arch_prctl grants tile data",
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0);
  check_moves();
  check_products();
  check_faults();
  check_context_switches();
  return failures == 0 ? 0 : 1;
}
