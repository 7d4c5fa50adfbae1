// Multiplies two rows of activations by an int8 weight with a scale for each output channel.
#include <woq/linear.h>

#include <cstdint>
#include <iostream>
#include <stdexcept>

int main() {
  constexpr int64_t kM = 2;
  constexpr int64_t kN = 3;
  constexpr int64_t kK = 4;
  const int8_t codes[kN][kK] = {{1, 2, 3, 4}, {-1, 0, 1, 0}, {100, 100, 100, 100}};
  const float scales[kN] = {1.0F, 0.5F, 0.25F};
  const float bias[kN] = {0, 10, 0};
  const float x[kM][kK] = {{1, 1, 1, 1}, {1, 2, 3, 4}};
  float y[kM][kN];

  // Views say where the numbers are; they own nothing.
  woq::QuantizedWeight weight;
  weight.format = woq::Format::kInt8;
  weight.codes = {codes, woq::DType::kInt8, kN, kK};
  weight.scales = {scales, woq::DType::kFloat32, kN, 1};
  woq::Options options;
  options.bias = {bias, woq::DType::kFloat32, 1, kN};

  try {
    const woq::PackedWeight packed = woq::pack(weight);  // once for each layer
    woq::woq_linear({x, woq::DType::kFloat32, kM, kK}, packed, {y, woq::DType::kFloat32, kM, kN},
                    options);
    for (const auto& row : y) std::cout << row[0] << " " << row[1] << " " << row[2] << "\n";
    std::cout << woq::explain(packed, kM, woq::DType::kFloat32, woq::DType::kFloat32, options);
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
