// Read bandwidth: the widest loads, from several streams at once, with nothing else in the loop.
#include <xbyak/xbyak.h>
#include <xbyak/xbyak_util.h>

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "probes.h"

namespace {

constexpr int kLine = 64;
constexpr int kChunk = 1 << 20;  // what a thread takes at a time
constexpr int kMaxStreams = 8;

class ReadLoop : public Xbyak::CodeGenerator {
 public:
  // An odd count of lines a stream keeps the streams in different cache sets.
  ReadLoop(int streams, int prefetch)
      : streams_(streams), lines_(((kChunk / kLine / streams) - 1) | 1) {
    const Xbyak::util::Cpu cpu;
    const bool avx = cpu.has(Xbyak::util::Cpu::tAVX);
    const bool avx512 = cpu.has(Xbyak::util::Cpu::tAVX512F);
    Xbyak::Label loop;
    mov(eax, lines_);
    align(64);
    L(loop);
    for (int s = 0; s < streams; ++s) {
      const Xbyak::RegExp line = rdi + (static_cast<size_t>(s) * lines_ * kLine);
      if (prefetch > 0) prefetcht0(ptr[line + prefetch]);
      if (avx512) {
        vmovaps(zmm0, ptr[line]);
      } else if (avx) {
        for (int i = 0; i < kLine; i += 32) vmovaps(ymm0, ptr[line + i]);
      } else {
        for (int i = 0; i < kLine; i += 16) movaps(xmm0, ptr[line + i]);
      }
    }
    add(rdi, kLine);
    dec(eax);
    jnz(loop, T_NEAR);
    if (avx) vzeroupper();
    ret();
  }

  double bytes() const { return static_cast<double>(streams_) * lines_ * kLine; }

 private:
  int streams_;
  int lines_;
};

const ReadLoop& read_loop(int streams, int prefetch) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, std::unique_ptr<ReadLoop>> loops;
  const std::scoped_lock lock(mutex);
  auto& loop = loops[{streams, prefetch}];
  if (!loop) loop = std::make_unique<ReadLoop>(streams, prefetch);
  return *loop;
}

}  // namespace

double woq_probe_read(const void* data, int64_t size, int streams, int prefetch, int threads) try {
  const bool aligned = reinterpret_cast<uintptr_t>(data) % kLine == 0;
  if (!aligned || size < 0 || streams < 1 || streams > kMaxStreams || threads < 1) return 0;
  const ReadLoop& loop = read_loop(streams, prefetch);
  const auto run = loop.getCode<void (*)(const char*)>();
  const int64_t chunks = size / kChunk;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t i = 0; i < chunks; ++i) run(static_cast<const char*>(data) + (i * kChunk));
  return loop.bytes() * static_cast<double>(chunks);
} catch (const std::exception&) {
  return 0;  // the system forbids executable memory
}
