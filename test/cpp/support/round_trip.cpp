#include "support/round_trip.h"

#include <tuple>
#include <vector>

#include "support/draw.h"
#include "support/reference.h"

namespace woq::test {
namespace {

Tensor buffer_for(const ConstMatrix& shape, Random& random) {
  return Tensor::like(shape, draw_placement(random, true));
}

// A scalar comes back once for each row.
std::string find_difference(const Tensor& got, const Tensor& original) {
  if (got.rows() * got.cols() == 0) return "";
  if (!original.present()) return "they were not packed";
  std::vector<double> values;
  for (int64_t row = 0; row < got.rows(); ++row) {
    for (int64_t col = 0; col < got.cols(); ++col) {
      values.push_back(original.get(row % original.rows(), col));
    }
  }
  return find_error(got, values, std::vector<double>(values.size()));
}

}  // namespace

std::string find_unpack_error(const Weight& weight, const PackedWeight& packed, Random& random) {
  const QuantizedWeight shape = packed.describe();
  if (shape.format != weight.format || shape.in_features != weight.in_features ||
      shape.codes.rows != weight.codes.rows() || shape.codes.cols != weight.codes.cols()) {
    return "describe() gives another format or size";
  }
  const Tensor codes = buffer_for(shape.codes, random);
  const Tensor scales = buffer_for(shape.scales, random);
  const Tensor zeros = buffer_for(shape.zeros, random);
  const Tensor offsets = buffer_for(shape.offsets, random);
  const Tensor g_idx = buffer_for(shape.g_idx, random);
  unpack(packed, {codes.view(), scales.view(), zeros.view(), offsets.view(), g_idx.view()}, 1);

  // The spare bits past K are no part of the weight.
  const FormatFacts& facts = facts_of(weight.format);
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  for (int64_t n = 0; n < codes.rows(); ++n) {
    for (int64_t k = 0; k < weight.in_features; ++k) {
      bool right = same(code_value(weight.format, codes, n, k),
                        code_value(weight.format, weight.codes, n, k));
      if (facts.block_size != 0 && k % facts.group_size == 0) {
        const BlockGroup got = block_group(weight.format, codes, n, k);
        const BlockGroup original = block_group(weight.format, weight.codes, n, k);
        right = right && same(got.scale, original.scale) && same(got.offset, original.offset);
      }
      if (!right)
        return "unpacked codes: [" + std::to_string(n) + ", " + std::to_string(k) + "] has changed";
    }
  }
  if (!codes.gaps_are_untouched()) return "unpacked codes: a byte outside the elements was written";
  using Part = std::tuple<const char*, const Tensor*, const Tensor*>;
  for (const auto& [name, got, original] :
       {Part{"scales", &scales, &weight.scales}, Part{"zeros", &zeros, &weight.zeros},
        Part{"offsets", &offsets, &weight.offsets}, Part{"g_idx", &g_idx, &weight.g_idx}}) {
    std::string error = find_difference(*got, *original);
    if (codes.rows() > 0 && got->cols() != original->cols()) error = "their shape has changed";
    if (!error.empty()) return std::string("unpacked ") + name + ": " + error;
  }
  return "";
}

std::string find_dequantize_error(const Weight& weight, const PackedWeight& packed,
                                  Random& random) {
  const ReferenceWeight reference(weight);
  const int64_t n = weight.codes.rows();
  const int64_t k = weight.in_features;
  for (const bool from_packed : {true, false}) {
    Tensor rows;
    if (n > 0 && random.one_in(2)) {
      const int64_t count = random.between(1, 20);
      const DType dtype = random.pick({DType::kInt32, DType::kInt64});
      rows = Tensor(dtype, 1, count, draw_placement(random, false));
      rows.generate(
          [&](int64_t, int64_t) { return static_cast<double>(random.between(0, n - 1)); });
    }
    const DType dtype = random.pick(kActivationTypes);
    const Tensor out(dtype, rows.present() ? rows.cols() : n, k, draw_placement(random, true));
    if (from_packed) {
      dequantize(packed, out.view(), rows.view(), 1);
    } else {
      dequantize(weight.view(), out.view(), rows.view(), 1);
    }

    std::vector<double> values;
    std::vector<double> bounds;
    for (int64_t i = 0; i < out.rows(); ++i) {
      const int64_t row = rows.present() ? static_cast<int64_t>(rows.get(0, i)) : i;
      for (int64_t at = row * k; at < (row + 1) * k; ++at) {
        values.push_back(reference.values[at]);
        bounds.push_back(reference.sizes[at] * 3.01 * 0x1p-24);  // subtract, multiply and add
      }
    }
    const std::string error = find_error(out, values, bounds);
    if (!error.empty())
      return (from_packed ? "dequantized packed: " : "dequantized view: ") + error;
  }
  return "";
}

}  // namespace woq::test
