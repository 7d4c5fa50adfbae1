// What the first entry of golden/tuning-v1.json was tuned for.
#ifndef WOQ_TEST_SUPPORT_TUNED_CALL_H_
#define WOQ_TEST_SUPPORT_TUNED_CALL_H_

#include "support/call.h"

namespace woq::test {

inline constexpr const char* kTunedCpu = "Example \xC2\xAE CPU";

inline Spec tuned_spec() {
  Spec spec;
  spec.m = 9;
  spec.n = 70;
  spec.k = 2100;
  spec.weight.format = Format::kInt4;
  spec.weight.group_size = 128;
  spec.threads = 2;
  return spec;
}

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_TUNED_CALL_H_
