#include "support/packed_bytes.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "support/runner.h"

namespace woq::test {

std::string try_to_use(const Bytes& bytes) {
  const Tensor guarded(DType::kUInt8, 1, static_cast<int64_t>(bytes.size()));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(guarded.data()));
  std::optional<PackedWeight> packed;
  try {
    packed = view_packed(guarded);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  const QuantizedWeight w = packed->describe();
  unpack(*packed,
         {Tensor::like(w.codes).view(), Tensor::like(w.scales).view(), Tensor::like(w.zeros).view(),
          Tensor::like(w.offsets).view(), Tensor::like(w.g_idx).view()},
         1);
  dequantize(*packed, Tensor(DType::kFloat32, w.codes.rows, w.in_features).view(), {}, 1);
  for (const int64_t m : {1, 17}) {
    Tensor x(DType::kBFloat16, m, w.in_features);
    x.fill(1);
    woq_linear(x.view(), *packed, Tensor(DType::kBFloat16, m, w.codes.rows).view());
  }
  return "";
}

void reseal(Bytes& bytes) {
  uint64_t sum = 0xCBF29CE484222325;
  for (int at = 0; at < kTagBytes - 8; at += 8) {
    sum = (sum ^ read_as<uint64_t>(&bytes[at])) * 0x100000001B3;
    sum ^= sum >> 32;
  }
  write_as(&bytes[kTagBytes - 8], sum);
}

}  // namespace woq::test
