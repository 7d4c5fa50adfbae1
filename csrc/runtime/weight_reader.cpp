#include "runtime/weight_reader.h"

#include <algorithm>

#include "weight/gather.h"

namespace woq {

using kernel::kLineBytes;
using kernel::kPanel;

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
    gathered_codes_ = per_thread.add<std::byte>(
        panels * odd_lines(segment * info_of(problem.format).bits / 8 * kPanel));
  }
}

void WeightReader::read_parameter(const WeightView& weight, int parameter, int64_t col,
                                  int64_t first_span, int64_t spans, float* out,
                                  std::byte* scratch) const {
  const Layout& layout = weight.layout();
  const DType dtype = layout.dtype(parameter);
  const int64_t group_bytes = kPanel * size_of(dtype);
  const bool one_to_one = layout.tag.per_group[parameter] != 0 && layout.tag.group_size == span_;
  const auto group_of = [&](int64_t span) -> int64_t {
    if (one_to_one) return span;
    return layout.tag.per_group[parameter] != 0 ? span * span_ / layout.tag.group_size : 0;
  };
  const int64_t first = group_of(first_span);
  const int64_t groups = group_of(first_span + spans - 1) + 1 - first;

  const std::byte* stored = gathered_parameter_.in(scratch);
  if (weight.is_packed()) {
    stored = weight.panel(col / kPanel) + layout.parameter_at[parameter] + first * group_bytes;
    // The next segment's: these few lines are too short a stream for the hardware to find.
    const int64_t left = (layout.columns(parameter) - first) * group_bytes;
    for (int64_t at = groups * group_bytes; at < std::min(left, 2 * groups * group_bytes);
         at += kLineBytes) {
      __builtin_prefetch(stored + at, 0, 2);
    }
  } else {
    gather_parameter(weight, parameter, col, first, groups, gathered_parameter_.in(scratch));
  }

  const auto widen = [&](const std::byte* from, int64_t count, float* to) {
    if (parameter == kScales && layout.format().e8m0_scales) {
      setup_.data.widen_e8m0(from, count, to);
    } else {
      setup_.data.widen(from, dtype, count, to);
    }
  };
  if (groups == spans) {
    widen(stored, spans * kPanel, out);
    return;
  }
  for (int64_t span = 0; span < spans; ++span) {
    widen(stored + (group_of(first_span + span) - first) * group_bytes, kPanel,
          out + span * kPanel);
  }
}

kernel::BTile WeightReader::read(const WeightView& weight, int64_t col, int32_t panels, int segment,
                                 bool continues, std::byte* scratch) const {
  const Layout& layout = weight.layout();
  const int64_t first_slot = setup_.segment_start(segment);
  const int64_t depth = setup_.segment_depth(segment);
  const int64_t bytes_per_slot = layout.format().bits * kPanel / 8;
  const bool grouped = setup_.problem.group_size != 0;

  float* const scales = parameters_[kScales].in(scratch);
  float* const zeros = layout.has(kZeros) ? parameters_[kZeros].in(scratch) : nullptr;
  float* const offsets = layout.needs_offsets() ? parameters_[kOffsets].in(scratch) : nullptr;
  const int64_t spans = grouped ? ceil_div(depth, span_) : 1;
  for (int32_t panel = 0; (grouped || !continues) && panel < panels; ++panel) {
    const int64_t at = panel * floats_per_panel_;
    for (int p = 0; p < kParameters; ++p) {
      if (!layout.has(p)) continue;
      read_parameter(weight, p, col + int64_t{panel} * kPanel, first_slot / span_, spans,
                     parameters_[p].in(scratch) + at, scratch);
    }
    if (zeros == nullptr) continue;
    if (offsets != nullptr && !layout.has(kOffsets))
      std::fill_n(offsets + at, spans * kPanel, 0.0F);
    setup_.data.split_zeros(zeros + at, scales + at, offsets != nullptr ? offsets + at : nullptr,
                            static_cast<float>(layout.format().default_zero), spans * kPanel);
  }
  const kernel::GroupTile groups{scales,
                                 zeros,
                                 offsets,
                                 floats_per_panel_,
                                 grouped ? kPanel : 0,
                                 __builtin_ctz(span_) - __builtin_ctz(setup_.plan.numerics.block)};

  if (weight.is_packed()) {
    return {weight.panel(col / kPanel) + first_slot * bytes_per_slot, kPanel,
            layout.panel_bytes / 4, groups};
  }
  const kernel::WordTile words{gathered_codes_.in(scratch), kPanel,
                               odd_lines(depth * bytes_per_slot) / 4};
  gather_codes(weight, setup_.data, col, panels, first_slot, depth, words);
  return {words.codes, words.ldb, words.panel_stride, groups};
}

}  // namespace woq
