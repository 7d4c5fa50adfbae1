#include "weight/gather.h"

#include <algorithm>
#include <cstring>

namespace woq {
namespace {

using kernel::kPanel;

// The word of a column that starts at a byte of its row, for any strides and tail.
uint32_t assemble_word(const WeightView& weight, int64_t column, int64_t first_byte) {
  if (column >= weight.n()) return 0;
  const ConstMatrix& codes = weight.plain().codes;
  const auto* row = static_cast<const uint8_t*>(codes.data) + column * codes.row_stride;
  if (codes.col_stride == 1 && first_byte + 4 <= codes.cols) {
    return load_unaligned<uint32_t>(row + first_byte);
  }
  uint32_t word = 0;
  for (int64_t i = 0; i < std::min<int64_t>(4, codes.cols - first_byte); ++i) {
    word |= uint32_t{row[(first_byte + i) * codes.col_stride]} << (8 * i);
  }
  return word;
}

// For codes that change their place within a column. A chunk of a panel stays in L1 meanwhile.
void rearrange_panel(const WeightView& weight, int64_t first_column, int64_t first_slot,
                     int64_t depth, std::byte* out, int64_t ldb) {
  const FormatInfo& format = weight.layout().format();
  for (int64_t done = 0; done < depth; done += kChunkCodes) {
    const int64_t count = std::min(kChunkCodes, depth - done) / 8;
    std::byte* const words = out + done * format.bits / 8 * ldb;
    for (int64_t j = 0; j < kPanel; ++j) {
      Octet octets[kChunkOctets];
      if (first_column + j < weight.n()) {
        gather_octets(weight, first_column + j, first_slot + done, count, octets);
      } else {
        std::fill_n(octets, count, 0);
      }
      octets_to_words(format, octets, count, words + 4 * j, 4 * ldb);
    }
  }
}

}  // namespace

void gather_octets(const WeightView& weight, int64_t n, int64_t first_slot, int64_t count,
                   Octet* out) {
  const PlainRow row(weight.layout().format(), weight.plain().codes, n, weight.k());
  if (!weight.is_reordered()) return row.read(first_slot / 8, count, out);
  auto* const codes = reinterpret_cast<uint8_t*>(out);
  for (int64_t i = 0; i < 8 * count; ++i) {
    const int64_t k = weight.k_of_slot(first_slot + i);
    codes[i] = k < 0 ? 0 : row.code(k);
  }
}

void gather_codes(const WeightView& weight, const kernel::DataStages& stages, int64_t first_column,
                  int64_t panels, int64_t first_slot, int64_t depth, const kernel::WordTile& out) {
  if (weight.gather_override != nullptr) {
    weight.gather_override(weight, stages, first_column, panels, first_slot, depth, out);
    return;
  }
  if (!weight.packs_by_transposing()) {
    for (int64_t p = 0; p < panels; ++p) {
      rearrange_panel(weight, first_column + p * kPanel, first_slot, depth,
                      out.codes + 4 * p * out.panel_stride, out.ldb);
    }
    return;
  }
  const ConstMatrix& codes = weight.plain().codes;
  const int bits = weight.layout().format().bits;
  const int64_t words = depth * bits / 32;
  const int64_t first_byte = first_slot * bits / 8;

  // The vector packers take the whole panels and words of the two dense layouts.
  const int64_t whole_panels = std::min(panels, (weight.n() - first_column) / kPanel);
  int64_t whole_words = std::min(words, (codes.cols - first_byte) / 4);
  if (whole_words <= 0 || (codes.col_stride != 1 && codes.row_stride != 1)) {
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
      uint32_t line[kPanel];
      for (int j = 0; j < kPanel; ++j) {
        line[j] = assemble_word(weight, first_column + p * kPanel + j, first_byte + 4 * w);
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

void gather_part(const WeightView& weight, BlockPart part, int64_t first_column, int64_t first,
                 int64_t count, std::byte* out) {
  if (count == 0) return;
  const int64_t columns = std::min<int64_t>(kPanel, weight.n() - first_column);
  if (columns < kPanel) std::memset(out, 0, count * kPanel * size_of(part));
  for (int64_t j = 0; j < columns; ++j) {
    PlainRow(weight.layout().format(), weight.plain().codes, first_column + j, weight.k())
        .read_part(part, first, count, out + j * size_of(part), kPanel);
  }
}

}  // namespace woq
