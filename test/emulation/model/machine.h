// The modelled CPU's tile unit, and a tap on its memory traffic. It follows Intel's instruction
// reference, and raises the signal that Linux would wherever the CPU faults.
#ifndef WOQ_TEST_EMULATION_MODEL_MACHINE_H_
#define WOQ_TEST_EMULATION_MODEL_MACHINE_H_

#include <cstddef>
#include <cstdint>

// Unrolled, the instrumented kernels would take ten times as long to compile.
#define WOQ_INLINE inline
#define WOQ_UNROLL
#define WOQ_NO_UNROLL

namespace woq::model {

// What arch_prctl grants. Without it, an instruction that uses tile data faults.
void permit_tile_data(bool permitted);

// The tile registers and their configuration belong to the calling thread.
void ldtilecfg(const void* config);
void sttilecfg(void* config);
void tilerelease();
void tilezero(int tile);
void tileloadd(int tile, const void* from, int64_t stride, bool streaming);
void tilestored(int tile, void* to, int64_t stride);
void tdpbf16ps(int c, int a, int b);
void tdpbssd(int c, int a, int b);

// An aligned store of 64 bytes.
void vmovdqa64(void* to, const void* line);

enum class Event : uint8_t {
  kLoad,  // of a vector
  kStore,
  kOperandStore,  // of a line of dequantized B
  kTileLoad,      // of one row
  kTileStream,
  kTileStore,
  kMultiply,  // this and the next have no address
  kConfigure,
};

// If set, it sees each event, in the order of the program. Only for calls on one thread.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void see(Event event, const void* address, size_t bytes) = 0;
};
extern Observer* observer;

inline void report(Event event, const void* address = nullptr, size_t bytes = 0) {
  if (observer != nullptr) observer->see(event, address, bytes);
}

}  // namespace woq::model

#endif  // WOQ_TEST_EMULATION_MODEL_MACHINE_H_
