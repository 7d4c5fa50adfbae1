// Each engine's peak: its multiply-add in a loop that touches no memory.
#include <sys/syscall.h>
#include <unistd.h>
#include <xbyak/xbyak.h>
#include <xbyak/xbyak_util.h>

#include <array>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "probes.h"

namespace {

using Xbyak::util::Cpu;

enum class Step : uint8_t {
  kMulpsAddps,
  kPmaddwdPaddd,
  kFma,
  kVpmaddwdVpaddd,
  kVpmaddubswVpaddw,
  kVpdpwssd,
  kVpdpbusd,
  kVdpbf16ps,
  kTdpbf16ps,
  kTdpbssd,
};

struct Engine {
  std::string_view isa;
  std::string_view arithmetic;
  Step step;
  int bits;      // of a vector register
  int products;  // in one step
};

// An ISA that has no row for an arithmetic uses that of the ISA which it extends.
constexpr std::array<Engine, 15> kEngines = {{
    {"portable", "fp32", Step::kMulpsAddps, 128, 4},
    {"portable", "int16", Step::kPmaddwdPaddd, 128, 8},
    {"avx2", "fp32", Step::kFma, 256, 8},
    {"avx2", "int16", Step::kVpmaddwdVpaddd, 256, 16},
    {"avx2", "int8", Step::kVpmaddubswVpaddw, 256, 32},
    {"avx_vnni", "int16", Step::kVpdpwssd, 256, 16},
    {"avx_vnni", "int8", Step::kVpdpbusd, 256, 32},
    {"avx512", "fp32", Step::kFma, 512, 16},
    {"avx512", "int16", Step::kVpmaddwdVpaddd, 512, 32},
    {"avx512", "int8", Step::kVpmaddubswVpaddw, 512, 64},
    {"avx512_vnni", "int16", Step::kVpdpwssd, 512, 32},
    {"avx512_vnni", "int8", Step::kVpdpbusd, 512, 64},
    {"avx512_bf16", "bf16", Step::kVdpbf16ps, 512, 32},
    {"amx", "bf16", Step::kTdpbf16ps, 512, 16 * 16 * 32},
    {"amx", "int8", Step::kTdpbssd, 512, 16 * 16 * 64},
}};

std::string_view extended_isa(std::string_view isa) {
  if (isa == "amx") return "avx512_bf16";
  if (isa == "avx512_bf16") return "avx512_vnni";
  if (isa == "avx512_vnni") return "avx512";
  if (isa == "avx_vnni") return "avx2";
  return {};
}

const Engine* find_engine(std::string_view isa, std::string_view arithmetic) {
  // A fold multiplies with the same instruction.
  arithmetic.remove_prefix(arithmetic.rfind('_') + 1);
  for (; !isa.empty(); isa = extended_isa(isa)) {
    for (const Engine& engine : kEngines) {
      if (engine.isa == isa && engine.arithmetic == arithmetic) return &engine;
    }
  }
  return nullptr;
}

bool tiles_permitted() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool runs_here(std::string_view isa) {
  static const Cpu cpu;
  if (isa == "avx2") return cpu.has(Cpu::tAVX2) && cpu.has(Cpu::tFMA);
  if (isa == "avx_vnni") return cpu.has(Cpu::tAVX_VNNI);
  if (isa == "avx512") return cpu.has(Cpu::tAVX512F) && cpu.has(Cpu::tAVX512BW);
  if (isa == "avx512_vnni") return cpu.has(Cpu::tAVX512_VNNI);
  if (isa == "avx512_bf16") return cpu.has(Cpu::tAVX512_BF16);
  if (isa == "amx") return cpu.has(Cpu::tAMX_BF16) && cpu.has(Cpu::tAMX_INT8) && tiles_permitted();
  return isa == "portable";
}

class PeakLoop : public Xbyak::CodeGenerator {
 public:
  explicit PeakLoop(const Engine& engine) : engine_(engine) {
    const bool tiles = engine.isa == "amx";
    // 12 sums + 2 products + 2 operands = 16 registers; 4 sums + 2 A + 2 B = 8 tiles. Both cover
    // the latency of the multiply-add times the ports that run it. AVX-512 has room for 24.
    const int vector_sums = engine.bits == 512 ? 24 : 12;
    sums_ = tiles ? 4 : vector_sums;
    Xbyak::Label loop;
    Xbyak::Label tile_config;
    if (tiles) {
      ldtilecfg(ptr[rip + tile_config]);  // which also zeroes the tiles
    } else {
      zero_registers();
    }
    mov(eax, kSteps / sums_);
    align(64);
    L(loop);
    for (int i = 0; i < sums_; ++i) emit_step(i);
    dec(eax);
    jnz(loop, T_NEAR);
    if (tiles) tilerelease();
    if (engine.bits > 128) vzeroupper();
    ret();
    if (tiles) emit_tile_config(tile_config);
  }

  double operations() const { return 2.0 * engine_.products * kSteps; }

 private:
  static constexpr int kSteps = 24 * 4096;

  Xbyak::Xmm vector(int index) const {
    if (engine_.bits == 512) return Xbyak::Zmm(index);
    if (engine_.bits == 256) return Xbyak::Ymm(index);
    return Xbyak::Xmm(index);
  }

  // Left-over subnormal values would slow the floating-point loops.
  void zero_registers() {
    for (int i = 0; i < sums_ + 4; ++i) {
      const Xbyak::Xmm v = vector(i);
      if (engine_.bits == 512) {
        vpxord(v, v, v);
      } else if (engine_.bits == 256) {
        vpxor(v, v, v);
      } else {
        pxor(v, v);
      }
    }
  }

  void emit_step(int i) {
    const Xbyak::Xmm sum = vector(i);
    const Xbyak::Xmm product = vector(sums_ + (i % 2));
    const Xbyak::Xmm a = vector(sums_ + 2);
    const Xbyak::Xmm b = vector(sums_ + 3);
    const auto encoding = engine_.bits == 512 ? Xbyak::EvexEncoding : Xbyak::VexEncoding;
    switch (engine_.step) {
      case Step::kMulpsAddps:
        movaps(product, a);
        mulps(product, b);
        addps(sum, product);
        break;
      case Step::kPmaddwdPaddd:
        movdqa(product, a);
        pmaddwd(product, b);
        paddd(sum, product);
        break;
      case Step::kFma:
        vfmadd231ps(sum, a, b);
        break;
      case Step::kVpmaddwdVpaddd:
        vpmaddwd(product, a, b);
        vpaddd(sum, sum, product);
        break;
      case Step::kVpmaddubswVpaddw:
        vpmaddubsw(product, a, b);
        vpaddw(sum, sum, product);
        break;
      case Step::kVpdpwssd:
        vpdpwssd(sum, a, b, encoding);
        break;
      case Step::kVpdpbusd:
        vpdpbusd(sum, a, b, encoding);
        break;
      case Step::kVdpbf16ps:
        vdpbf16ps(sum, a, b);
        break;
      case Step::kTdpbf16ps:
        tdpbf16ps(Xbyak::Tmm(i), Xbyak::Tmm(4 + (i / 2)), Xbyak::Tmm(6 + (i % 2)));
        break;
      case Step::kTdpbssd:
        tdpbssd(Xbyak::Tmm(i), Xbyak::Tmm(4 + (i / 2)), Xbyak::Tmm(6 + (i % 2)));
        break;
    }
  }

  // Palette 1, with eight tiles of 16 rows of 64 bytes.
  void emit_tile_config(Xbyak::Label& label) {
    align(64);
    L(label);
    for (int i = 0; i < 16; ++i) db(i == 0 ? 1 : 0);
    for (int i = 0; i < 16; ++i) dw(i < 8 ? 64 : 0);
    for (int i = 0; i < 16; ++i) db(i < 8 ? 16 : 0);
  }

  Engine engine_;
  int sums_ = 0;
};

const PeakLoop* peak_loop(const Engine& engine) {
  static std::mutex mutex;
  static std::map<const Engine*, std::unique_ptr<PeakLoop>> loops;
  const std::scoped_lock lock(mutex);
  auto& loop = loops[&engine];
  if (!loop && runs_here(engine.isa)) loop = std::make_unique<PeakLoop>(engine);
  return loop.get();
}

}  // namespace

double woq_probe_peak(const char* isa, const char* arithmetic, int64_t batches, int threads) try {
  const Engine* engine = find_engine(isa, arithmetic);
  const PeakLoop* loop = engine != nullptr ? peak_loop(*engine) : nullptr;
  if (loop == nullptr || batches < 1 || threads < 1) return 0;
  const auto run = loop->getCode<void (*)()>();
  // Dynamic, so that one slow core does not set the limit of all.
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t i = 0; i < batches; ++i) run();
  return loop->operations() * static_cast<double>(batches);
} catch (const std::exception&) {
  return 0;  // the system forbids executable memory
}
