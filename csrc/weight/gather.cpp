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

// Writes `words` words of each column, which are its row's bytes from first_byte on.
void transpose_words(const WeightView& weight, const kernel::DataStages& stages,
                     int64_t first_column, int64_t panels, int64_t first_byte, int64_t words,
                     const kernel::WordTile& out) {
  const ConstMatrix& codes = weight.plain().codes;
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
      uint32_t line[kPanel] = {};
      for (int j = 0; j < kPanel && first_byte + 4 * w < codes.cols; ++j) {
        line[j] = assemble_word(weight, first_column + p * kPanel + j, first_byte + 4 * w);
      }
      std::memcpy(out.codes + 4 * (p * out.panel_stride + w * out.ldb), line, sizeof(line));
    }
  }
}

// A run of blocks of one panel, transposed. It stays in L1 while it is taken apart.
class TransposedBlocks {
 public:
  static constexpr int64_t kMostCodes = 1024;

  TransposedBlocks(const WeightView& weight, const kernel::DataStages& stages,
                   const BlockInfo& block, int64_t first_column, int64_t first, int64_t count) {
    // The packers are fastest on whole lines of each row.
    const int64_t words = round_up(count * block.bytes / 4 + 2, kernel::kLineBytes / 4);
    transpose_words(weight, stages, first_column, 1, first * block.bytes, words,
                    {lines_, kPanel, 0});
  }

  const std::byte* lines() const { return lines_; }

 private:
  // No block takes more than 9 bits a code.
  alignas(64) std::byte lines_[kMostCodes * 9 / 8 * kPanel];
};

// 32 codes of a stream of bits, as a block.
BlockInfo block_of_stream(int bits) {
  BlockInfo block{32, 4 * bits, {32, 0, {{bits, true, {}}}}, {}};
  for (int octet = 0; octet < 4; ++octet) block.codes.slices[0].positions[octet] = 8 * bits * octet;
  return block;
}

// For any order and tail, one column at a time.
void rearrange_columns(const WeightView& weight, int64_t first_column, int64_t first_slot,
                       int64_t depth, const kernel::WordTile& out) {
  const FormatInfo& format = weight.layout().format();
  for (int64_t done = 0; done < depth; done += kChunkCodes) {
    const int64_t count = std::min(kChunkCodes, depth - done) / 8;
    std::byte* const words = out.codes + done * format.bits / 8 * out.ldb;
    for (int64_t j = 0; j < kPanel; ++j) {
      Octet octets[kChunkOctets] = {};
      if (first_column + j < weight.n()) {
        gather_octets(weight, first_column + j, first_slot + done, count, octets);
      }
      octets_to_words(format, octets, count, words + 4 * j, 4 * out.ldb);
    }
  }
}

// For codes that change their place within a column.
void rearrange_panel(const WeightView& weight, const kernel::DataStages& stages,
                     int64_t first_column, int64_t first_slot, int64_t depth,
                     kernel::WordTile out) {
  const FormatInfo& format = weight.layout().format();
  const BlockInfo block = format.block != nullptr ? *format.block : block_of_stream(format.bits);
  const int64_t end = first_slot + depth;
  // The vector packers take the whole units below K.
  const bool in_units = !weight.is_reordered() && first_slot % 32 == 0;
  const int64_t units_end = in_units ? std::min(end, weight.k()) / 32 * 32 : 0;
  int64_t slot = first_slot;
  while (slot < units_end) {
    const int64_t start = slot / block.size * block.size;
    const int64_t stop = std::min(units_end, start + TransposedBlocks::kMostCodes);
    const TransposedBlocks blocks(weight, stages, block, first_column, start / block.size,
                                  ceil_div(stop - start, block.size));
    stages.pack_block_codes(block, format.planes, blocks.lines(), (slot - start) / 32,
                            (stop - slot) / 32, out);
    out.codes += (stop - slot) * format.bits / 8 * out.ldb;
    slot = stop;
  }
  rearrange_columns(weight, first_column, slot, end - slot, out);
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
  if (weight.packs_by_transposing()) {
    const int bits = weight.layout().format().bits;
    transpose_words(weight, stages, first_column, panels, first_slot * bits / 8, depth * bits / 32,
                    out);
    return;
  }
  for (int64_t p = 0; p < panels; ++p) {
    rearrange_panel(weight, stages, first_column + p * kPanel, first_slot, depth,
                    {out.codes + 4 * p * out.panel_stride, out.ldb, 0});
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

void gather_parts(const WeightView& weight, const kernel::DataStages& stages, int64_t first_column,
                  int64_t first_group, int64_t groups, std::array<std::byte*, kBlockParts> out) {
  const FormatInfo& format = weight.layout().format();
  const BlockInfo& block = *format.block;
  const int64_t per_block = block.size / format.group_size;
  const int64_t columns = std::min<int64_t>(kPanel, weight.n() - first_column);
  for (int64_t group = first_group, stop = 0; group < first_group + groups; group = stop) {
    const int64_t start = group / per_block * per_block;
    stop = std::min(first_group + groups, start + TransposedBlocks::kMostCodes / format.group_size);
    const int64_t count = ceil_div(stop - start, per_block);
    const TransposedBlocks blocks(weight, stages, block, first_column, start / per_block, count);
    for (const BlockPart part : kEveryBlockPart) {
      if (block.parts[part].count == 0) continue;
      const int64_t size = size_of(part);
      const int64_t elements = part < kSubScales ? count : stop - group;
      stages.pack_block_part(block, part, blocks.lines(), part < kSubScales ? 0 : group - start,
                             elements, out[part]);
      // The bias was taken off the padding too.
      for (int64_t i = 0; columns < kPanel && i < elements; ++i) {
        std::memset(out[part] + (i * kPanel + columns) * size, 0, (kPanel - columns) * size);
      }
      out[part] += elements * kPanel * size;
    }
  }
}

}  // namespace woq
