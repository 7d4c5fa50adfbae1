#include "plan/targets.h"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "base/refuse.h"

namespace woq {
namespace {

// The streaming kernel reads one stream a thread, which is best on Zen 4 and 5. Skylake needs more.
// Prefetching it into L1 gains up to 7% on Zen 5, and lost in a trial on Zen 4.
// From Zen 4 on, vdpbf16ps issues as often as a multiply-add and makes twice the products. Intel's
// cores split it into several operations, and gain nothing. They also add 512 bits only on the
// ports that multiply.
// clang-format off
constexpr Target kTargets[] = {
    // name              measured streamed  to L1  panels prefetch wide   rows fused fp32 words         bytes         winograd columns memory region bf16
    {"default",          false,   0,        false, 4,     16384,   512,   1,   8,    8,   {18, 18, 9},  {18, 18, 9},  0,       256,    6,     7000,  false},
    {"zen2",             false,   8,        false, 4,     16384,   512,   1,   8,    8,   {18, 18, 9},  {18, 18, 9},  0,       256,    5,     7000,  false},
    {"zen3",             true,    8,        false, 4,     16384,   512,   1,   8,    8,   {18, 18, 9},  {18, 18, 9},  0,       256,    6,     7000,  false},
    {"zen4",             true,    21,       false, 4,     16384,   16384, 1,   32,   16,  {33, 33, 22}, {33, 33, 22}, 64,      256,    4.5,   7000,  true},
    {"zen5",             true,    24,       true,  4,     16384,   2048,  4,   24,   12,  {10, 25, 13}, {10, 40, 20}, 48,      256,    5,     7000,  true},
    {"skylake",          true,    0,        false, 4,     16384,   16384, 1,   12,   8,   {16, 16, 10}, {16, 16, 10}, 0,       256,    4,     7000,  false},
    {"ice-lake",         true,    0,        false, 4,     16384,   1024,  3,   8,    8,   {14, 14, 10}, {24, 24, 14}, 0,       256,    4.5,   7000,  false},
    {"sapphire-rapids",  false,   0,        false, 4,     16384,   1024,  3,   8,    8,   {14, 14, 10}, {24, 24, 14}, 0,       256,    3.5,   9000,  false},
    {"granite-rapids",   false,   0,        false, 4,     16384,   1024,  3,   8,    8,   {14, 14, 10}, {24, 24, 14}, 0,       256,    3.5,   9000,  false},
    {"alder-lake",       false,   0,        false, 4,     16384,   16384, 1,   8,    8,   {14, 14, 7},  {14, 14, 7},  0,       256,    6,     7000,  false},
};
// clang-format on

// Held to AVX2, the later cores cross over where Zen 3 does.
const char* name_of_amd(int family, bool avx512) {
  if (family == 0x17) return "zen2";  // and the first Zen, which is nearest to it
  if (family != 0x19 && family != 0x1A) return "default";
  return !avx512 ? "zen3" : family == 0x19 ? "zen4" : "zen5";
}

const char* name_of_intel(int family, int model) {
  if (family == 0x13) return "granite-rapids";  // Diamond Rapids
  if (family == 0x12) return "alder-lake";      // Nova Lake
  if (family != 6) return "default";
  const auto among = [&](std::initializer_list<int> models) {
    return std::find(models.begin(), models.end(), model) != models.end();
  };
  if (among({0x4E, 0x55, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6})) return "skylake";
  if (among({0x6A, 0x6C, 0x7D, 0x7E, 0x8C, 0x8D, 0xA7})) return "ice-lake";
  if (among({0x8F, 0xCF})) return "sapphire-rapids";
  if (among({0xAD, 0xAE})) return "granite-rapids";
  const bool hybrid = among({0x97, 0x9A, 0xAA, 0xAC, 0xB7, 0xBA, 0xBF, 0xD7}) ||  // Alder Lake on
                      among({0xB5, 0xC5, 0xC6, 0xBD, 0xCC, 0xD5});  // Arrow, Lunar, Panther Lake
  // Sierra and Clearwater Forest and their like have only the hybrids' small cores.
  return hybrid || among({0xAF, 0xB6, 0xBE, 0xDD}) ? "alder-lake" : "default";
}

// Whether this is the server CPU that its row was measured on, with all its instructions in use.
bool was_measured(bool amd, int family, int model, int stepping, bool avx512) {
  if (amd && family == 0x19 && model < 0x10) return true;               // Milan
  if (amd) return avx512 && model < (family == 0x19 ? 0x20 : 0x10);     // Genoa, Turin
  return avx512 && (model == 0x6A || (model == 0x55 && stepping < 5));  // then comes Cascade Lake
}

}  // namespace

const Target& default_target() { return kTargets[0]; }

const Target& target_named(const char* what, std::string_view name) {
  std::string names;
  for (const Target& target : kTargets) {
    if (name == target.name) return target;
    names.append(names.empty() ? "" : ", ").append(target.name);
  }
  refuse(what, " must be one of ", names);
}

Target target_of_cpu(std::string_view vendor, int family, int model, bool avx512, int stepping) {
  const bool amd = vendor == "AuthenticAMD";
  if (!amd && vendor != "GenuineIntel") return default_target();
  Target target =
      target_named("target", amd ? name_of_amd(family, avx512) : name_of_intel(family, model));
  target.measured = target.measured && was_measured(amd, family, model, stepping, avx512);
  return target;
}

}  // namespace woq
