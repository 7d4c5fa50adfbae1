#include "weight/row.h"

#include <algorithm>

#include "contract.h"

namespace woq {

WeightRow::WeightRow(const WeightView& weight, int64_t n)
    : weight_(weight), bits_(weight.layout().format().bits) {
  using kernel::kPanel;
  const Layout& layout = weight.layout();
  const QuantizedWeight& plain = weight.plain();
  const bool packed = weight.is_packed();
  const std::byte* panel = packed ? weight.panel(n / kPanel) : nullptr;
  codes_ = reinterpret_cast<const uint8_t*>(packed ? panel + 4 * (n % kPanel)
                                                   : address_of(plain.codes, n, 0));
  byte_stride_ = packed ? 1 : plain.codes.col_stride;
  word_stride_ = packed ? kernel::kLineBytes : 4 * byte_stride_;
  for (int p = 0; p < kParameters; ++p) {
    if (!layout.has(p)) continue;
    const DType dtype = layout.dtype(p);
    if (packed) {
      const std::byte* first = panel + layout.parameter_at[p] + n % kPanel * size_of(dtype);
      parameters_[p] = {first,         dtype, 1,
                        layout.groups, 0,     layout.tag.per_group[p] != 0 ? kPanel : 0};
    } else {
      const ConstMatrix& values = plain.*kParameterOf[p];
      parameters_[p] = {address_of(values, n, 0), dtype, 1, layout.groups, 0, values.col_stride};
    }
  }
}

WeightRow::Group WeightRow::group(int64_t index) const {
  const Layout& layout = weight_.layout();
  const auto value = [&](int p, float absent) {
    return layout.has(p) ? load_float(parameters_[p], 0, index) : absent;
  };
  const float scale = layout.format().e8m0_scales
                          ? decode_e8m0(load_integer(parameters_[kScales], 0, index))
                          : value(kScales, 1);
  // Adding -0, unlike adding 0, changes no value.
  return {scale, value(kZeros, static_cast<float>(layout.format().default_zero)),
          value(kOffsets, -0.0F)};
}

void WeightRow::dequantize(int64_t first_slot, int64_t count, float* out) const {
  const Layout& layout = weight_.layout();
  const float* values = layout.format().values;
  const int64_t group_size = layout.tag.group_size != 0 ? layout.tag.group_size : layout.depth;
  const bool through_order = weight_.is_reordered() && !weight_.is_packed();
  const int64_t last = first_slot + count;
  for (int64_t slot = first_slot; slot < last;) {
    const Group g = group(slot / group_size);
    const int64_t end = std::min(last, (slot / group_size + 1) * group_size);
    for (; slot < end; ++slot) {
      const uint8_t held =
          code(through_order ? std::max<int64_t>(weight_.k_of_slot(slot), 0) : slot);
      const float value = bits_ == 8 ? static_cast<float>(static_cast<int8_t>(held)) : values[held];
      *out++ = (value - g.zero) * g.scale + g.offset;
    }
  }
}

}  // namespace woq
