#include "weight/gather.h"

#include <algorithm>
#include <cstring>

namespace woq {
namespace {

using kernel::kPanel;

// The word of a column that starts at `slot`, for any strides, order and tail.
uint32_t assemble_word(const WeightView& weight, int64_t column, int64_t slot) {
  if (column >= weight.n()) return 0;
  const ConstMatrix& codes = weight.plain().codes;
  const auto* row = static_cast<const uint8_t*>(codes.data) + column * codes.row_stride;
  const int bits = weight.layout().format().bits;
  const int64_t first_byte = slot * bits / 8;
  uint32_t word = 0;
  if (!weight.is_reordered()) {
    if (codes.col_stride == 1 && first_byte + 4 <= codes.cols) {
      return load_unaligned<uint32_t>(row + first_byte);
    }
    for (int64_t i = 0; i < std::min<int64_t>(4, codes.cols - first_byte); ++i) {
      word |= uint32_t{row[(first_byte + i) * codes.col_stride]} << (8 * i);
    }
    return word;
  }
  for (int shift = 0; shift < 32; shift += bits, ++slot) {
    const int64_t k = weight.k_of_slot(slot);
    if (k < 0) continue;
    const uint32_t byte = row[k * bits / 8 * codes.col_stride];
    word |= (bits == 8 ? byte : (byte >> (4 * (k % 2))) & 15U) << shift;
  }
  return word;
}

}  // namespace

void gather_codes(const WeightView& weight, const kernel::DataStages& stages, int64_t first_column,
                  int64_t panels, int64_t first_slot, int64_t depth, const kernel::WordTile& out) {
  if (weight.gather_override != nullptr) {
    weight.gather_override(weight, stages, first_column, panels, first_slot, depth, out);
    return;
  }
  const ConstMatrix& codes = weight.plain().codes;
  const int bits = weight.layout().format().bits;
  const int64_t words = depth * bits / 32;
  const int64_t first_byte = first_slot * bits / 8;

  // The vector packers take the whole panels and words of the two dense layouts.
  const int64_t whole_panels = std::min(panels, (weight.n() - first_column) / kPanel);
  int64_t whole_words = std::min(words, (codes.cols - first_byte) / 4);
  if (weight.is_reordered() || whole_words <= 0 ||
      (codes.col_stride != 1 && codes.row_stride != 1)) {
    whole_words = 0;
  } else if (codes.col_stride == 1) {
    for (int64_t p = 0; p < whole_panels; ++p) {
      stages.pack_rows(address_of(codes, first_column + p * kPanel, first_byte), codes.row_stride,
                       whole_words, {out.codes + 4 * p * out.panel_stride, out.ldb, 0});
    }
  } else {
    stages.pack_columns(address_of(codes, first_column, first_byte), codes.col_stride, whole_words,
                        whole_panels, out);
  }

  for (int64_t p = 0; p < panels; ++p) {
    for (int64_t w = p < whole_panels ? whole_words : 0; w < words; ++w) {
      const int64_t slot = first_slot + w * (32 / bits);
      uint32_t line[kPanel];
      for (int j = 0; j < kPanel; ++j) {
        line[j] = assemble_word(weight, first_column + p * kPanel + j, slot);
      }
      std::memcpy(out.codes + 4 * (p * out.panel_stride + w * out.ldb), line, sizeof(line));
    }
  }
}

void gather_parameter(const WeightView& weight, int parameter, int64_t first_column,
                      int64_t first_group, int64_t groups, std::byte* out) {
  if (groups == 0) return;
  const ConstMatrix& values = weight.plain().*kParameterOf[parameter];
  const int64_t size = size_of(values.dtype);
  const int64_t columns = std::min<int64_t>(kPanel, weight.n() - first_column);
  if (columns < kPanel) std::memset(out, 0, groups * kPanel * size);
  if (groups < kPanel) {  // the longer side makes the inner loop
    for (int64_t g = 0; g < groups; ++g) {
      copy_elements(address_of(values, first_column, first_group + g), values.row_stride,
                    out + g * kPanel * size, 1, columns, size);
    }
    return;
  }
  for (int64_t j = 0; j < columns; ++j) {
    copy_elements(address_of(values, first_column + j, first_group), values.col_stride,
                  out + j * size, kPanel, groups, size);
  }
}

}  // namespace woq
