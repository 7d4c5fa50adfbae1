#include "host/cpu_features.h"

#include <cerrno>
#include <cstring>
#include <iterator>
#include <system_error>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "base/environment.h"
#include "base/names.h"
#include "base/registry.h"
#include "tables.h"

namespace woq {
namespace {

#if defined(__x86_64__)

struct Leaf {
  uint32_t eax = 0;
  uint32_t ebx = 0;
  uint32_t ecx = 0;
  uint32_t edx = 0;
};

Leaf cpuid(uint32_t leaf, uint32_t subleaf = 0) {
  Leaf out;
  __get_cpuid_count(leaf, subleaf, &out.eax, &out.ebx, &out.ecx, &out.edx);
  return out;
}

template <int... kBits>
bool has_bits(uint32_t word) {
  return (((word >> kBits & 1U) != 0) && ...);
}

uint32_t isas_of_cpu() {
  uint32_t isas = bit_of(Isa::kPortable);
  if (!has_bits<12, 27, 28, 29>(cpuid(1).ecx)) return isas;  // FMA, OSXSAVE, AVX, F16C
  uint32_t saved = 0;                                        // the state that the OS saves
  asm("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const Leaf seven = cpuid(7);
  const Leaf seven_one = seven.eax >= 1 ? cpuid(7, 1) : Leaf{};
  const bool avx2 = has_bits<1, 2>(saved) && has_bits<5>(seven.ebx);
  // F, DQ, BW and VL.
  const bool avx512 = avx2 && has_bits<5, 6, 7>(saved) && has_bits<16, 17, 30, 31>(seven.ebx);
  const bool vnni = avx512 && has_bits<11>(seven.ecx);
  const bool bf16 = vnni && has_bits<5>(seven_one.eax);
  if (avx2) isas |= bit_of(Isa::kAvx2);
  if (avx2 && has_bits<4>(seven_one.eax)) isas |= bit_of(Isa::kAvxVnni);
  if (avx512) isas |= bit_of(Isa::kAvx512);
  if (vnni) isas |= bit_of(Isa::kAvx512Vnni);
  if (bf16) isas |= bit_of(Isa::kAvx512Bf16);
  if (bf16 && has_bits<17, 18>(saved) && has_bits<22, 24, 25>(seven.edx)) isas |= bit_of(Isa::kAmx);
  return isas;
}

int family_of_cpu() {
  const uint32_t id = cpuid(1).eax;
  return static_cast<int>((id >> 8 & 15U) + (id >> 20 & 255U));
}

int model_number_of_cpu() {
  const uint32_t id = cpuid(1).eax;
  return static_cast<int>((id >> 4 & 15U) | (id >> 12 & 0xF0U));
}

Target target_of_host(bool avx512) {
  const Leaf zero = cpuid(0);
  const uint32_t vendor[] = {zero.ebx, zero.edx, zero.ecx};
  return target_of_cpu({reinterpret_cast<const char*>(vendor), sizeof(vendor)}, family_of_cpu(),
                       model_number_of_cpu(), avx512, static_cast<int>(cpuid(1).eax & 15U));
}

std::string model_of_cpu() {
  const Leaf leaves[] = {cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004)};
  char brand[sizeof(leaves) + 1] = {};
  std::memcpy(brand, leaves, sizeof(leaves));
  std::string name = brand;
  name.erase(name.find_last_not_of(' ') + 1);
  name.erase(0, name.find_first_not_of(' '));
  // Hypervisors often give every generation one brand name.
  return name + " (family " + std::to_string(family_of_cpu()) + ", model " +
         std::to_string(model_number_of_cpu()) + ")";
}

#else

uint32_t isas_of_cpu() { return bit_of(Isa::kPortable); }
Target target_of_host(bool /*avx512*/) { return default_target(); }
std::string model_of_cpu() { return "not x86-64"; }

#endif

// Empty if the process may now use tile data.
std::string request_amx() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return "";
  return "the kernel refused permission (arch_prctl: " + std::generic_category().message(errno) +
         ")";
#else
  return "permission can be requested only on Linux";
#endif
}

uint32_t allowed_isas() {
  std::string name = environment_variable("WOQGEMM_ISA");
  for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return name.empty() ? ~0U : isas_up_to(isa_named("WOQGEMM_ISA", name));
}

}  // namespace

CpuFeatures detect_cpu_features() {
  const uint32_t allowed = allowed_isas();
  const uint32_t present = isas_of_cpu();
  CpuFeatures features;
  features.model = model_of_cpu();
  for (size_t i = 0; i < std::size(kIsaNames); ++i) {
    const auto isa = static_cast<Isa>(i);
    std::string obstacle;
    if ((present & bit_of(isa)) == 0) {
      obstacle = "the CPU or the OS lacks it";
    } else if (built_data_stages(isa) == nullptr) {
      obstacle = "this build lacks it";
    } else if ((allowed & bit_of(isa)) == 0) {
      obstacle = "WOQGEMM_ISA rules it out";
    } else if (isa == Isa::kAmx) {
      obstacle = request_amx();
    }
    if (obstacle.empty()) features.isas |= bit_of(isa);
    features.report +=
        std::string(kIsaNames[i]) + (obstacle.empty() ? ": yes" : ": no, ") + obstacle + "\n";
  }
  features.target = target_of_host((features.isas & bit_of(Isa::kAvx512)) != 0);
  return features;
}

}  // namespace woq
