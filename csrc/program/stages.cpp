#include "program/stages.h"

#include "host/host.h"

namespace woq::program {

extern const Stages portable_stages, avx2_stages, avx512_stages, avx512_bf16_stages;

const Stages& host_stages() { return stages_of(host_machine()); }

const Stages& stages_of([[maybe_unused]] const Machine& machine) {
#ifdef __x86_64__
  if (machine.has(Isa::kAvx512Bf16) && machine.target.fast_bf16_dot) return avx512_bf16_stages;
  if (machine.has(Isa::kAvx512)) return avx512_stages;
  if (machine.has(Isa::kAvx2)) return avx2_stages;
#endif
  return portable_stages;
}

}  // namespace woq::program
