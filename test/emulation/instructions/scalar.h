// What the instruction checks share: bit casts, and the line that each check prints.
#ifndef WOQ_TEST_EMULATION_INSTRUCTIONS_SCALAR_H_
#define WOQ_TEST_EMULATION_INSTRUCTIONS_SCALAR_H_

#include <cstdint>
#include <cstdio>
#include <cstring>

template <typename To, typename From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen_bf16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

inline int failures = 0;

inline void report(const char* what, bool passed) {
  std::printf("%s %s\n", passed ? "ok    " : "FAILED", what);
  std::fflush(stdout);
  if (!passed) ++failures;
}

#endif  // WOQ_TEST_EMULATION_INSTRUCTIONS_SCALAR_H_
