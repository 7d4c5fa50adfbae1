// libFuzzer's entry to the two parsers in C++. Input that starts as a packed weight does is one.
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "plan/tuning.h"
#include "support/draw.h"
#include "support/packed_bytes.h"
#include "support/reference.h"
#include "support/runner.h"
#include "support/tuned_call.h"

namespace woq::test {
namespace {

// The fuzzer could never find a checksum, so it is given the right one.
void use_packed_weight(Bytes bytes) {
  if (bytes.size() >= kTagBytes) reseal(bytes);
  const QuantizedWeight weight = PackedWeight::view(bytes.data(), bytes.size()).describe();
  // A weight with no rows or no columns can be huge the other way, and so would x or y be.
  if (weight.codes.rows + weight.in_features < 100000) try_to_use(bytes);
}

void use_tuning_table(std::string_view text) {
  Machine machine;
  machine.cpus = 2;
  machine.tuning = std::make_shared<TuningTable>(parse_tuning_table(text, kTunedCpu));
  static Call call(tuned_spec());
  static const Reference reference(call);
  if (machine.tuning->plans.empty()) return;
  Runner runner(call, machine);
  runner.run(runner.default_plan());
  if (const std::string error = find_error(call.y, reference); !error.empty()) {
    throw std::runtime_error(error);
  }
}

}  // namespace
}  // namespace woq::test

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// Nor could it find the size that another format needs, so now and then it gets a new weight.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  woq::test::Random random(seed);
  if (random.one_in(64)) {
    const woq::test::Weight weight(woq::test::draw_spec(random, 20000).weight, 9, 41, random);
    const woq::PackedWeight packed = woq::pack(weight.view(), 1);
    if (packed.size() <= most) {
      std::memcpy(data, packed.data(), packed.size());
      return packed.size();
    }
  }
  return LLVMFuzzerMutate(data, size, most);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  try {
    if (input.substr(0, 4) == "WOQP") {
      woq::test::use_packed_weight({input.begin(), input.end()});
    } else {
      woq::test::use_tuning_table(input);
    }
  } catch (const std::invalid_argument&) {
    return 0;  // a refusal is right; any other exception ends the run
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
