// Copies packed weights into memory that is placed as `pack` places its own.
#if defined(__linux__)
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "arguments.h"
#include "base/memory.h"
#include "host/host.h"
#include "host/numa.h"
#include "host/topology.h"

namespace woq::ops {
namespace {

using torch::stable::detail::from;

constexpr size_t kCacheLine = 64;

size_t padded(size_t size) { return (size + kCacheLine - 1) / kCacheLine * kCacheLine; }

// Each run with a policy is a mapping of its own, and a large mixture of experts has more runs than
// Linux allows a process mappings. Pages that have been written stay where they are without one.
void drop_policy([[maybe_unused]] std::byte* data, [[maybe_unused]] size_t size,
                 [[maybe_unused]] size_t nodes) {
#if defined(__linux__)
  const std::vector<size_t> cuts = node_cuts(data, size, nodes);
  if (cuts.empty()) return;
  syscall(SYS_mbind, data + cuts.front(), cuts.back() - cuts.front(), MPOL_DEFAULT, nullptr, 0UL,
          0U);
#endif
}

void join_packed_kernel(StableIValue* values, uint64_t /*arguments*/, uint64_t /*results*/) {
  const auto tensors = Stack(values).take<std::vector<Tensor>>();
  std::vector<PackedWeight> weights;
  size_t total = 0;
  for (const Tensor& tensor : tensors) {
    weights.push_back(view_packed(tensor));
    total += padded(weights.back().size());
  }
  Matrix view;
  const Tensor joined = allocate({static_cast<int64_t>(total)}, DType::kUInt8, view);
  const Tensor extents = allocate({static_cast<int64_t>(weights.size()), 2}, DType::kInt64, view);
  auto* const bytes = static_cast<std::byte*>(joined.mutable_data_ptr());
  auto* extent = static_cast<int64_t*>(extents.mutable_data_ptr());
  advise_huge_pages(bytes, total);

  const std::vector<int>& nodes = host_topology().nodes;
  size_t start = 0;
  for (const PackedWeight& weight : weights) {
    const size_t size = weight.size();
    place_on_nodes(bytes + start, size, nodes);
    std::memcpy(bytes + start, weight.data(), size);
    std::memset(bytes + start + size, 0, padded(size) - size);
    if (weights.size() > 1) drop_policy(bytes + start, size, nodes.size());
    *extent++ = static_cast<int64_t>(start);
    *extent++ = static_cast<int64_t>(size);
    start += padded(size);
  }
  values[0] = from(joined);
  values[1] = from(extents);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(woqgemm, CompositeExplicitAutograd, m) {
  m.impl("_join_packed", noting_refusals<join_packed_kernel>);
}

}  // namespace woq::ops
