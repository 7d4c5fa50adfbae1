#include "runtime/weight_reader.h"

#include <algorithm>
#include <cstring>

#include "runtime/prefetch.h"
#include "weight/gather.h"

namespace woq {
namespace {

using kernel::kPanel;

}  // namespace

WeightReader::WeightReader(const Setup& setup, ScratchLayout& per_thread)
    : setup_(setup), span_(kernel::span_of(setup.problem.group_size)) {
  const Problem& problem = setup.problem;
  const int64_t segment = setup.plan.numerics.segment;
  const int64_t panels = setup.plan.nc / kPanel;
  floats_per_panel_ = kPanel * (problem.group_size == 0 ? 1 : (segment / span_) | 1);
  const bool needed[kParameters] = {true, problem.has_zeros, problem.has_offsets};
  for (int p = 0; p < kParameters; ++p) {
    if (needed[p]) parameters_[p] = per_thread.add<float>(panels * floats_per_panel_);
  }
  if (problem.storage != Storage::kPacked) {
    gathered_parameter_ = per_thread.add<std::byte>(floats_per_panel_ * size_of(DType::kFloat64));
    gathered_panel_bytes_ = odd_lines(segment * info_of(problem.format).bits / 8 * kPanel);
    gathered_codes_ = per_thread.add<std::byte>(panels * gathered_panel_bytes_);
  }
}

void WeightReader::read_parameter(const WeightPiece& piece, int parameter, int64_t spans,
                                  std::byte* scratch) const {
  const WeightView& weight = piece.weight;
  const Layout& layout = weight.layout();
  const DType dtype = layout.dtype(parameter);
  const bool e8m0 = parameter == kScales && layout.format().e8m0_scales;
  const auto widen = [&](const std::byte* from, int64_t count, float* to) {
    e8m0 ? setup_.data.widen_e8m0(from, count, to) : setup_.data.widen(from, dtype, count, to);
  };
  const bool per_group = layout.tag.per_group[parameter] != 0;
  const int64_t first_span = setup_.segment_start(piece.segment) >> __builtin_ctz(span_);
  const auto group_of = [&](int64_t span) -> int64_t {
    if (!per_group) return 0;
    // The padding of the last unit may reach past the last group.
    return std::min(layout.tag.group_size == span_ ? span : span * span_ / layout.tag.group_size,
                    layout.groups - 1);
  };
  const int64_t first = group_of(first_span);
  const int64_t groups = group_of(first_span + spans - 1) + 1 - first;
  const int64_t group_bytes = kPanel * size_of(dtype);
  const int64_t bytes = groups * group_bytes;

  // Packed parameters are too short a stream for the hardware to find. After these come those of
  // the next segment, or of the first segment of the next tile.
  const int64_t ahead = first + groups < layout.columns(parameter)
                            ? bytes
                            : piece.panels * layout.panel_bytes - first * group_bytes;
  float* out = parameters_[parameter].in(scratch);
  for (int32_t panel = 0; panel < piece.panels; ++panel, out += floats_per_panel_) {
    const std::byte* stored = gathered_parameter_.in(scratch);
    if (weight.is_packed()) {
      stored = weight.panel(piece.col / kPanel + panel) + layout.parameter_at[parameter] +
               first * group_bytes;
      prefetch_bytes(stored, ahead, bytes);
    } else {
      gather_parameter(weight, parameter, piece.col + int64_t{panel} * kPanel, first, groups,
                       gathered_parameter_.in(scratch));
    }
    widen(stored, groups * kPanel, out);
    // Each span takes a copy of its group's values, which are never further on.
    for (int64_t span = spans - 1; groups != spans && span > 0; --span) {
      std::memmove(out + span * kPanel, out + (group_of(first_span + span) - first) * kPanel,
                   kPanel * sizeof(float));
    }
  }
}

// The groups of blocks are spans.
void WeightReader::read_blocks(const WeightPiece& piece, int64_t groups, std::byte* scratch) const {
  const WeightView& weight = piece.weight;
  const Layout& layout = weight.layout();
  const FormatInfo& format = layout.format();
  const int64_t first_group = setup_.segment_start(piece.segment) >> __builtin_ctz(span_);
  const int group_bits = __builtin_ctz(format.block->size) - __builtin_ctz(span_);
  const int64_t first_block = first_group >> group_bits;
  const int64_t blocks = ((first_group + groups - 1) >> group_bits) + 1 - first_block;
  const bool last_segment = first_group + groups == layout.groups;
  const int64_t real_groups = ((weight.k() + span_ - 1) >> __builtin_ctz(span_)) - first_group;

  // What a panel has of each part in this segment.
  struct Range {
    int64_t first;
    int64_t count;
    int64_t line;  // the bytes of one element of each column
  };
  Range ranges[kBlockParts];
  for (const BlockPart part : kEveryBlockPart) {
    ranges[part] = {part < kSubScales ? first_block : first_group,
                    part < kSubScales ? blocks : groups, kPanel * size_of(part)};
    if (format.block->parts[part].count == 0) ranges[part] = {};
  }

  kernel::BlockScales from{};
  from.scheme = format.scheme;
  from.groups_per_block = 1 << group_bits;
  from.skipped = static_cast<int32_t>(first_group - (first_block << group_bits));
  from.decoder_zero = static_cast<float>(format.code_zero - format.default_zero);
  const std::byte** const parts[kBlockParts] = {&from.scales, &from.offsets, &from.sub_scales,
                                                &from.sub_offsets};
  for (int32_t panel = 0; panel < piece.panels; ++panel) {
    const int64_t column = piece.col + int64_t{panel} * kPanel;
    if (weight.is_packed()) {
      const std::byte* const stored = weight.panel(column / kPanel);
      for (const BlockPart part : kEveryBlockPart) {
        const auto [first, count, line] = ranges[part];
        *parts[part] = stored + layout.part_at[part] + first * line;
        prefetch_bytes(
            *parts[part],
            last_segment ? piece.panels * layout.panel_bytes - first * line : count * line,
            count * line);
      }
      if (format.takes_scales) from.scales = stored + layout.parameter_at[kScales];
    } else {
      std::byte* to = gathered_parameter_.in(scratch);
      std::array<std::byte*, kBlockParts> gathered{};
      for (const BlockPart part : kEveryBlockPart) {
        *parts[part] = gathered[part] = to;
        to += ranges[part].count * ranges[part].line;
      }
      gather_parts(weight, setup_.data, column, first_group, groups, gathered);
      if (format.takes_scales) {
        gather_parameter(weight, kScales, column, 0, 1, to);
        from.scales = to;
      }
    }
    if (format.takes_scales) from.row_dtype = layout.dtype(kScales);
    const int64_t at = panel * floats_per_panel_;
    float* const scales = parameters_[kScales].in(scratch) + at;
    float* const offsets =
        format.has_strip_offsets() ? parameters_[kOffsets].in(scratch) + at : nullptr;
    setup_.data.widen_blocks(from, groups, scales, offsets);
    // What a block holds for a group beyond K must not set the unit of a fold.
    for (int64_t group = real_groups; group < groups; ++group) {
      std::fill_n(scales + group * kPanel, kPanel, 0.0F);
      if (offsets != nullptr) std::fill_n(offsets + group * kPanel, kPanel, 0.0F);
    }
  }
}

kernel::GroupTile WeightReader::read_groups(const WeightPiece& piece, bool continues,
                                            std::byte* scratch) const {
  const Layout& layout = piece.weight.layout();
  const bool grouped = setup_.problem.group_size != 0;
  float* const scales = parameters_[kScales].in(scratch);
  float* const zeros = layout.has(kZeros) ? parameters_[kZeros].in(scratch) : nullptr;
  float* const offsets = layout.needs_offsets() ? parameters_[kOffsets].in(scratch) : nullptr;
  const int span_bits = __builtin_ctz(span_);
  if (grouped || !continues) {
    const int64_t spans =
        grouped ? (setup_.segment_depth(piece.segment) + span_ - 1) >> span_bits : 1;
    if (layout.format().block != nullptr) {
      read_blocks(piece, spans, scratch);
    } else {
      for (int p = 0; p < kParameters; ++p) {
        if (layout.has(p)) read_parameter(piece, p, spans, scratch);
      }
    }
    for (int32_t panel = 0; zeros != nullptr && panel < piece.panels; ++panel) {
      const int64_t at = panel * floats_per_panel_;
      if (offsets != nullptr && !layout.has(kOffsets)) {
        std::fill_n(offsets + at, spans * kPanel, 0.0F);
      }
      setup_.data.split_zeros(zeros + at, scales + at, offsets != nullptr ? offsets + at : nullptr,
                              static_cast<float>(layout.format().default_zero), spans * kPanel);
    }
  }
  return {scales, zeros, offsets, floats_per_panel_, grouped ? kPanel : 0, span_bits};
}

void WeightReader::read_codes(const WeightPiece& piece, int32_t k, int32_t depth,
                              std::byte* scratch, kernel::BTile& b) const {
  const WeightView& weight = piece.weight;
  const Layout& layout = weight.layout();
  const int64_t first_slot = setup_.segment_start(piece.segment);
  const int64_t bytes_per_slot = layout.format().bits * kPanel / 8;
  b.ldb = kPanel;
  if (weight.is_packed()) {
    b.codes = weight.panel(piece.col / kPanel) + first_slot * bytes_per_slot;
    b.panel_stride = layout.panel_bytes / 4;
    return;
  }
  std::byte* const codes = gathered_codes_.in(scratch);
  gather_codes(weight, setup_.data, piece.col, piece.panels, first_slot + k, depth,
               {codes + k * bytes_per_slot, kPanel, gathered_panel_bytes_ / 4});
  b.codes = codes;
  b.panel_stride = gathered_panel_bytes_ / 4;
}

void WeightReader::read_one_code(const WeightPiece& piece, int32_t panel, int32_t k,
                                 std::byte* scratch, kernel::BTile& b) const {
  const ConstMatrix codes = piece.weight.plain().codes;
  const int bits = piece.weight.layout().format().bits;
  const int64_t column = piece.col + int64_t{panel} * kPanel;
  const int64_t columns = std::min<int64_t>(kPanel, piece.weight.n() - column);
  const int64_t byte = k * bits / 8;
  const std::byte* const from =
      address_of(codes, column, setup_.segment_start(piece.segment) * bits / 8 + byte);
  b = {gathered_codes_.in(scratch), kPanel, gathered_panel_bytes_ / 4, b.groups};
  std::byte* const to = gathered_codes_.in(scratch) + panel * gathered_panel_bytes_ +
                        byte / 4 * kernel::kLineBytes + byte % 4;
  for (int64_t j = 0; j < columns; ++j) to[4 * j] = from[j * codes.row_stride];
}

}  // namespace woq
