#include <woq/weight.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/refuse.h"
#include "base/rounding.h"
#include "host/host.h"
#include "host/numa.h"
#include "host/topology.h"
#include "weight/gather.h"

namespace woq {
namespace {

using kernel::kPanel;

void pack_view(const WeightView& weight, std::byte* out, int threads) {
  const Layout& layout = weight.layout();
  const kernel::DataStages& stages = data_stages(host_machine());
  place_on_nodes(out, layout.bytes, host_topology().nodes);
  std::memset(out, 0, layout.first_panel);
  std::memcpy(out, &layout.tag, sizeof(Tag));
  for (int64_t slot = 0; weight.is_reordered() && slot < layout.depth; ++slot) {
    const auto k = static_cast<int32_t>(weight.k_of_slot(slot));
    std::memcpy(out + sizeof(Tag) + 4 * slot, &k, sizeof(k));
  }

  // A K x N weight is read a row at a time, so a task takes enough panels to use whole lines.
  // Blocks are read once for their codes and again for their parts, so they should stay in L2.
  const int64_t per_task = layout.format().block != nullptr ? 1 : 16;
  const int64_t panels = ceil_div(weight.n(), kPanel);
  parallel_for(ceil_div(panels, per_task), threads, [&](int64_t task) {
    const int64_t first = task * per_task;
    const int64_t count = std::min(per_task, panels - first);
    std::byte* panel = out + layout.first_panel + first * layout.panel_bytes;
    gather_codes(weight, stages, first * kPanel, count, 0, layout.depth,
                 {panel, kPanel, layout.panel_bytes / 4});
    const int64_t codes_end = layout.parameter_at[kScales];
    for (int64_t p = first; p < first + count; ++p, panel += layout.panel_bytes) {
      std::memset(panel + codes_end, 0, layout.panel_bytes - codes_end);
      for (int parameter = 0; parameter < kParameters; ++parameter) {
        if (!layout.has(parameter)) continue;
        gather_parameter(weight, parameter, p * kPanel, 0, layout.columns(parameter),
                         panel + layout.parameter_at[parameter]);
      }
      if (layout.format().block == nullptr) continue;
      std::array<std::byte*, kBlockParts> parts{};
      for (const BlockPart part : kEveryBlockPart) parts[part] = panel + layout.part_at[part];
      gather_parts(weight, stages, p * kPanel, 0, layout.groups, parts);
    }
  });
}

}  // namespace

PackedWeight::PackedWeight(std::shared_ptr<const void> data, size_t size)
    : data_(std::move(data)), size_(size) {}

PackedWeight PackedWeight::view(const void* data, size_t size) {
  read_layout(data, size);
  return {std::shared_ptr<const void>(std::shared_ptr<const void>(), data), size};
}

QuantizedWeight PackedWeight::describe() const {
  return describe_layout(read_layout(data(), size()));
}

size_t packed_size(const QuantizedWeight& weight) { return layout_of(validate(weight)).bytes; }

void pack_into(const QuantizedWeight& weight, void* data, size_t size, int threads) {
  const WeightView view(weight);
  if (data == nullptr || size != static_cast<size_t>(view.layout().bytes)) {
    refuse("the buffer has ", data == nullptr ? 0 : size, " bytes; this weight packs into ",
           view.layout().bytes);
  }
  advise_huge_pages(data, size);
  pack_view(view, static_cast<std::byte*>(data), threads);
}

PackedWeight pack(const QuantizedWeight& weight, int threads) {
  const WeightView view(weight);
  Allocation bytes = allocate(view.layout().bytes, /*huge_pages=*/true);
  pack_view(view, bytes.get(), threads);
  return {std::move(bytes), static_cast<size_t>(view.layout().bytes)};
}

}  // namespace woq
