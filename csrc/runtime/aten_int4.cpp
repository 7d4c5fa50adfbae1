#include "runtime/aten_int4.h"

#include <algorithm>
#include <cstring>

#include "base/refuse.h"

namespace woq {
namespace {

using kernel::kPanel;

using PanelBytes = uint8_t __attribute__((vector_size(kPanel)));

// The codes of one panel for one k, a byte each.
PanelBytes read_codes(const uint8_t* row, int64_t column, int64_t width, bool halves) {
  PanelBytes codes;
  if (halves) {
    const bool high = column >= width / 2;
    std::memcpy(&codes, row + column - (high ? width / 2 : 0), kPanel);
    return high ? codes >> 4 : codes & 15;
  }
  for (int j = 0; j < kPanel; ++j) codes[j] = (row[(column + j) / 2] >> (4 * (j % 2))) & 15;
  return codes;
}

// Pairs consecutive k of each column, which makes the K x N layout that the packers read.
template <int kWidth, bool kHalves>
void gather(const WeightView& weight, const kernel::DataStages& stages, int64_t first_column,
            int64_t panels, int64_t first_slot, int64_t depth, const kernel::WordTile& out) {
  constexpr int64_t kChunk = 256;  // values of k: 2 KiB of pairs
  PanelBytes pairs[kChunk / 2];
  const auto* data = static_cast<const uint8_t*>(weight.plain().codes.data);
  for (int64_t panel = 0; panel < panels; ++panel) {
    const int64_t column = first_column + panel * kPanel;
    const int64_t block = column / kWidth * kWidth;
    const int64_t width = std::min<int64_t>(kWidth, weight.n() - block);
    const bool halves = kHalves && width == kWidth;
    const uint8_t* row = data + (block * weight.k() + first_slot * width) / 2;
    for (int64_t done = 0; done < depth; done += kChunk) {
      const int64_t count = std::min(kChunk, depth - done);
      for (int64_t i = 0; i < count / 2; ++i, row += width) {
        pairs[i] = read_codes(row, column - block, width, halves) |
                   read_codes(row + width / 2, column - block, width, halves) << 4;
      }
      std::byte* words = out.codes + 4 * (panel * out.panel_stride + done / 8 * out.ldb);
      stages.pack_columns(reinterpret_cast<const std::byte*>(pairs), kPanel, count / 8, 1,
                          {words, out.ldb, 0});
    }
  }
}

}  // namespace

void use_aten_order(WeightView& weight, AtenOrder order) {
  const ConstMatrix& codes = weight.plain().codes;
  if (weight.is_packed() || weight.layout().tag.format != Format::kInt4 || weight.is_reordered() ||
      weight.n() % kPanel != 0 || weight.k() % kernel::kStep != 0 || codes.col_stride != 1 ||
      codes.row_stride != codes.cols) {
    refuse("codes in ATen's order must be dense int4, with N and K multiples of ", kPanel);
  }
  switch (order) {
    case AtenOrder::kNeighbours32:
      weight.gather_override = gather<32, false>;
      return;
    case AtenOrder::kHalves32:
      weight.gather_override = gather<32, true>;
      return;
    case AtenOrder::kHalves64:
      weight.gather_override = gather<64, true>;
      return;
  }
  refuse("aten_order is ", static_cast<int>(order), ", which this release does not know");
}

}  // namespace woq
