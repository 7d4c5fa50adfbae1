#include "decoder/stages.h"

#include "host/host.h"

namespace woq::decoder {

extern const Stages portable_stages, avx2_stages, avx512_stages, avx512_bf16_stages;

const Stages& host_stages() {
#ifdef __x86_64__
  const Machine& machine = host_machine();
  if (machine.has(Isa::kAvx512Bf16) && machine.target.fast_bf16_dot) return avx512_bf16_stages;
  if (machine.has(Isa::kAvx512)) return avx512_stages;
  if (machine.has(Isa::kAvx2)) return avx2_stages;
#endif
  return portable_stages;
}

}  // namespace woq::decoder
