#include "weight/layout.h"

#include <algorithm>
#include <cstddef>

#include "base/refuse.h"
#include "base/rounding.h"
#include "contract.h"
#include "weight/elements.h"
#include "weight/validate.h"

namespace woq {
namespace {

// FNV-1a on 64-bit words. Each step is a bijection, so a change within one word always shows.
uint64_t checksum_of(const Tag& tag) {
  uint64_t sum = 0xCBF29CE484222325;
  for (size_t at = 0; at < offsetof(Tag, checksum); at += sizeof(uint64_t)) {
    sum ^= load_unaligned<uint64_t>(reinterpret_cast<const std::byte*>(&tag) + at);
    sum *= 0x100000001B3;
    sum ^= sum >> 32;
  }
  return sum;
}

// With N and K at most 2^24, no size here comes near overflow.
Layout expand(const Tag& tag) {
  using kernel::kLineBytes;
  using kernel::kPanel;
  Layout layout{};
  layout.tag = tag;
  const FormatInfo& format = layout.format();
  layout.depth = round_up(tag.k, format.depth_unit());
  // Blocks are whole, so they have parameters for the padding too.
  layout.groups = count_groups(format.block != nullptr ? layout.depth : tag.k, tag.group_size);
  layout.first_panel = sizeof(Tag);
  if (tag.reordered != 0) {
    layout.depth =
        round_up(layout.groups * std::min(tag.group_size, layout.depth), format.depth_unit());
    layout.first_panel += round_up(4 * layout.depth, kLineBytes);
  }
  int64_t at = layout.depth * format.bits / 8 * kPanel;
  for (int p = 0; p < kParameters; ++p) {
    layout.parameter_at[p] = at;
    if (layout.has(p)) at += layout.columns(p) * kPanel * size_of(layout.dtype(p));
  }
  for (const BlockPart part : kEveryBlockPart) {
    layout.part_at[part] = at;
    at += layout.elements(part) * kPanel * size_of(part);
  }
  layout.panel_bytes = round_up(at, kLineBytes);
  layout.bytes = layout.first_panel + ceil_div(tag.n, kPanel) * layout.panel_bytes;
  return layout;
}

// A checksum finds damage, not a tag that was wrong when it was summed.
void check_fields(const Tag& tag) {
  check_sizes(tag.format, tag.n, tag.k, tag.group_size);
  const FormatInfo& format = info_of(tag.format);
  const int may_vary = tag.group_size != 0 && format.block == nullptr ? 1 : 0;
  bool sound = tag.version == static_cast<uint32_t>(format.layout_version) &&
               (tag.dtypes[kScales] != Tag::kAbsent) == format.takes_scales &&
               tag.reordered <= may_vary;
  for (int p = 0; p < kParameters; ++p) {
    const bool present = tag.dtypes[p] != Tag::kAbsent;
    if (present) check_parameter_type(tag.format, p, static_cast<DType>(tag.dtypes[p]));
    sound = sound && tag.per_group[p] <= (present ? may_vary : 0);
  }
  if (!sound) refuse("the packed weight is damaged: its tag contradicts itself");
}

}  // namespace

Layout layout_of(const QuantizedWeight& weight) {
  Tag tag{};
  tag.magic = Tag::kMagic;
  tag.version = info_of(weight.format).layout_version;
  tag.n = weight.codes.rows;
  tag.k = weight.in_features;
  tag.group_size = weight.group_size;
  tag.format = weight.format;
  for (int p = 0; p < kParameters; ++p) {
    const ConstMatrix& values = weight.*kParameterOf[p];
    const bool present = p == kScales ? info_of(weight.format).takes_scales : values.present();
    tag.dtypes[p] = present ? static_cast<int8_t>(values.dtype) : Tag::kAbsent;
    tag.per_group[p] = present && values.cols != 1 && weight.group_size != 0 ? 1 : 0;
  }
  tag.reordered = weight.g_idx.present() ? 1 : 0;
  tag.checksum = checksum_of(tag);
  return expand(tag);
}

Layout read_layout(const void* data, size_t size) {
  if (data == nullptr || size < sizeof(Tag)) {
    refuse("the packed weight has ", data == nullptr ? 0 : size, " bytes, too few for its tag");
  }
  const auto tag = load_unaligned<Tag>(data);
  if (tag.magic != Tag::kMagic) refuse("the packed weight was not made by pack(): it has no tag");
  if (tag.version < 1 || tag.version > Tag::kLastVersion) {
    refuse("the packed weight has layout version ", tag.version,
           "; this release reads versions 1 to ", Tag::kLastVersion);
  }
  if (tag.checksum != checksum_of(tag)) {
    refuse("the packed weight is damaged: its tag fails its checksum");
  }
  check_fields(tag);
  const Layout layout = expand(tag);
  if (size != static_cast<size_t>(layout.bytes)) {
    refuse("the packed weight has ", size, " bytes; its tag needs ", layout.bytes);
  }
  return layout;
}

QuantizedWeight describe_layout(const Layout& layout) {
  const Tag& tag = layout.tag;
  QuantizedWeight weight;
  weight.format = tag.format;
  weight.group_size = tag.group_size;
  weight.in_features = tag.k;
  weight.codes = {nullptr, code_type(tag.format), tag.n, layout.format().code_bytes(tag.k)};
  for (int p = 0; p < kParameters; ++p) {
    if (!layout.has(p)) continue;
    weight.*kParameterOf[p] = {nullptr, layout.dtype(p), tag.n, layout.columns(p)};
  }
  if (tag.reordered != 0) weight.g_idx = {nullptr, DType::kInt32, 1, tag.k};
  return weight;
}

}  // namespace woq
