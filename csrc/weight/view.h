// A checked weight, packed or in place, as the rest of the library reads it.
#ifndef WOQ_WEIGHT_VIEW_H_
#define WOQ_WEIGHT_VIEW_H_

#include <woq/weight.h>

#include <cstddef>
#include <vector>

#include "data_contract.h"
#include "weight/elements.h"
#include "weight/layout.h"

namespace woq {

// The caller keeps the weight's memory alive.
class WeightView {
 public:
  explicit WeightView(const QuantizedWeight& weight);
  explicit WeightView(const PackedWeight& weight) : WeightView(weight.data(), weight.size()) {}
  WeightView(const void* packed, size_t size);

  const Layout& layout() const { return layout_; }
  int64_t n() const { return layout_.tag.n; }
  int64_t k() const { return layout_.tag.k; }
  bool is_packed() const { return packed_ != nullptr; }
  bool is_reordered() const { return layout_.tag.reordered != 0; }

  // Whether a row of the plain codes is already a column of packed words.
  bool packs_by_transposing() const {
    return layout_.format().packs_by_transposing() && !is_reordered();
  }

  // Only when packed.
  const std::byte* panel(int64_t index) const {
    return packed_ + layout_.first_panel + index * layout_.panel_bytes;
  }

  // Only when in place. A scalar or a value a row has strides of zero, so [n, g] always reads.
  const QuantizedWeight& plain() const { return plain_; }

  // The k that a slot below layout().depth holds, or -1 for padding. The tag's checksum does not
  // cover the order, so an entry that is out of range counts as padding.
  int64_t k_of_slot(int64_t slot) const {
    int64_t held = slot;
    if (is_reordered()) {
      held = is_packed() ? load_unaligned<int32_t>(packed_ + sizeof(Tag) + 4 * slot) : order_[slot];
    }
    return held >= 0 && held < k() ? held : -1;
  }

  // Stands in for gather_codes where the codes have an order that strides cannot describe.
  void (*gather_override)(const WeightView& weight, const kernel::DataStages& stages,
                          int64_t first_column, int64_t panels, int64_t first_slot, int64_t depth,
                          const kernel::WordTile& out) = nullptr;

 private:
  QuantizedWeight plain_;
  Layout layout_;
  const std::byte* packed_ = nullptr;
  std::vector<int32_t> order_;
};

}  // namespace woq

#endif  // WOQ_WEIGHT_VIEW_H_
