#include "weight/view.h"

namespace woq {

WeightView::WeightView(const QuantizedWeight& weight)
    : plain_(validate(weight)), layout_(layout_of(plain_)) {
  for (const auto parameter : kParameterOf) {
    ConstMatrix& values = plain_.*parameter;
    if (values.rows == 1) values.row_stride = 0;
    if (values.cols == 1) values.col_stride = 0;
  }
  if (!is_reordered()) return;
  order_.assign(layout_.depth, -1);
  std::vector<int32_t> members(layout_.groups);
  for (int32_t i = 0; i < k(); ++i) {
    const int64_t group = load_integer(plain_.g_idx, 0, i);
    order_[group * plain_.group_size + members[group]++] = i;
  }
}

WeightView::WeightView(const void* packed, size_t size)
    : layout_(read_layout(packed, size)), packed_(static_cast<const std::byte*>(packed)) {}

}  // namespace woq
