// What a program needs in order to run kernels that the Inductor lowering generated. It is linked
// with --wrap=woq_runtime, so that it can tell the generated stages from the library's own.
#include <cstdio>
#include <vector>

#include "contract.h"
#include "inductor/abi.h"

extern "C" const WoqRuntime* __real_woq_runtime(int32_t version);

namespace {

using woq::kernel::MultiplyStages;

// Publishes a copy of the table whose fused stage says that it ran.
template <int kSlot>
void publish_watched(const char* name, const void* stages) {
  static const char* own_name = nullptr;
  static MultiplyStages original;
  static MultiplyStages watched;
  if (own_name != nullptr) {
    if constexpr (kSlot < 15) publish_watched<kSlot + 1>(name, stages);
    return;
  }
  own_name = name;
  original = watched = *static_cast<const MultiplyStages*>(stages);
  watched.fused = [](const woq::kernel::Product& product) {
    [[maybe_unused]] static const int said = std::printf("ran %s\n", own_name);
    original.fused(product);
  };
  __real_woq_runtime(WOQ_ABI_VERSION)->publish_stages(name, &watched);
}

// Memory that converts to whatever pointer a kernel takes.
struct Bytes {
  std::vector<unsigned char> bytes;

  template <typename T>
  operator T*() {  // NOLINT(google-explicit-constructor)
    return reinterpret_cast<T*>(bytes.data());
  }

  void print(const char* label) const {
    std::printf("%s ", label);
    for (const unsigned char byte : bytes) std::printf("%02x", byte);
    std::printf("\n");
  }
};

}  // namespace

extern "C" const WoqRuntime* __wrap_woq_runtime(int32_t version) {
  static const WoqRuntime runtime = [version] {
    WoqRuntime copy = *__real_woq_runtime(version);
    copy.publish_stages = publish_watched<0>;
    return copy;
  }();
  return &runtime;
}
