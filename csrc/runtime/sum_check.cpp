#include "runtime/sum_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/registry.h"
#include "plan/numerics.h"

namespace woq {
namespace {

using kernel::kPanel;

using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));

Floats magnitudes(const float* values) {
  Integers bits;
  std::memcpy(&bits, values, sizeof(bits));
  return reinterpret_cast<Floats>(bits & 0x7FFFFFFF);
}

bool is_all(Integers mask) {
  uint64_t halves[2];
  std::memcpy(halves, &mask, sizeof(halves));
  return ~(halves[0] & halves[1]) == 0;
}

// For four columns. The scales of the first block stand for the segment's.
Floats sizes_at(const kernel::Product& product, int column) {
  const kernel::GroupTile& groups = product.b.groups;
  const int spans = ((std::min(product.depth, kernel::kMaxBlock) - 1) >> groups.shift) + 1;
  const float* scales = groups.scales + column / kPanel * groups.panel_stride + column % kPanel;
  Floats size = magnitudes(scales);
  for (int span = 1; span < spans; ++span) {
    const Floats other = magnitudes(scales + int64_t{span} * groups.span_stride);
    size = other > size ? other : size;
  }
  return size;
}

// Whether some weight of the panel is not zero, and no sum stands out of the noise. NaN does.
bool is_drowned(const kernel::Product& product, int32_t row, int panel, float noise) {
  const float* sums = product.c.values + row * product.c.ldc;
  Integers empty = ~Integers{};
  for (int j = panel * kPanel; j < (panel + 1) * kPanel; j += 4) {
    const Floats sizes = sizes_at(product, j);
    if (!is_all(magnitudes(sums + j) <= sizes * noise)) return false;
    empty &= sizes == 0;
  }
  return !is_all(empty);
}

const Engine& fp32_beside(const Engine& engine) {
  const Engine* nearest = &kEngines[0];
  for (const Engine& other : kEngines) {
    if (other.arithmetic == Arithmetic::kFp32 && other.isa <= engine.isa) nearest = &other;
  }
  return *nearest;
}

}  // namespace

SumCheck::SumCheck(const Setup& setup, const ConvertedX& x, ScratchLayout& per_thread)
    : setup_(setup), x_(x) {
  const Numerics& numerics = setup.plan.numerics;
  if (numerics.least_sum == 0) return;
  // A typical weight is about a quarter of the largest that its scale allows.
  margin_ = numerics.least_sum * largest_value(setup.problem.format) / 4;
  sizes_ = per_thread.add<float>(setup.plan.nc / 4);
  widened_ = per_thread.add<float>(numerics.segment);
  values_ = per_thread.add<std::byte>(numerics.segment * int64_t{sizeof(float)});
  blocks_ = per_thread.add<kernel::XBlock>(numerics.segment / kernel::kStep);
  outliers_ = per_thread.add<kernel::Outlier>(numerics.segment);
}

float SumCheck::noise_of(int64_t chunk_row, int segment) const {
  return margin_ * std::sqrt(x_.leftovers(chunk_row, segment).remainder.noise);
}

bool SumCheck::finds_loss(int64_t chunk_row, int segment, const kernel::Product& product,
                          std::byte* scratch) const {
  if (margin_ == 0) return false;
  // A panel's first four columns nearly always clear it.
  float* const sizes = sizes_.in(scratch);
  for (int64_t panel = 0; panel < product.panels; ++panel) {
    const Floats size = sizes_at(product, static_cast<int>(panel) * kPanel);
    std::memcpy(sizes + 4 * panel, &size, sizeof(size));
  }
  for (int32_t row = 0; row < product.rows; ++row) {
    const float noise = noise_of(chunk_row + row, segment);
    const float* sums = product.c.values + row * product.c.ldc;
    for (int64_t panel = 0; noise != 0 && panel < product.panels; ++panel) {
      if (is_all(magnitudes(sums + panel * kPanel) <= magnitudes(sizes + 4 * panel) * noise) &&
          is_drowned(product, row, static_cast<int>(panel), noise)) {
        return true;
      }
    }
  }
  return false;
}

void SumCheck::mend(int64_t job_row, int64_t chunk_row, int segment, const kernel::Product& product,
                    std::byte* scratch) const {
  const Engine& engine = fp32_beside(*setup_.plan.numerics.engine);
  const Numerics numerics = numerics_for(setup_.problem, engine);
  const kernel::MultiplyStages& stages = *built_multiply_stages(engine, setup_.problem.format);
  const kernel::Conversion how = conversion_for(setup_.problem, numerics, stages);
  for (int32_t row = 0; row < product.rows; ++row) {
    const float noise = noise_of(chunk_row + row, segment);
    float* const sums = product.c.values + row * product.c.ldc;
    const auto drowned = [&](int panel) { return is_drowned(product, row, panel, noise); };
    int32_t outliers = -1;
    for (int32_t first = 0; noise != 0 && first < product.panels; ++first) {
      if (!drowned(first)) continue;
      if (outliers < 0) {
        read_x(setup_, job_row + row, segment, widened_.in(scratch));
        outliers = stages
                       .convert(widened_.in(scratch), product.depth, how, values_.in(scratch),
                                blocks_.in(scratch), outliers_.in(scratch))
                       .outliers;
      }
      kernel::Product run = product;
      run.a = {values_.in(scratch), reinterpret_cast<const std::byte*>(blocks_.in(scratch)), 0};
      run.b.codes += 4 * product.b.panel_stride * first;
      run.b.groups = advance(run.b.groups, first * run.b.groups.panel_stride);
      run.c.values = sums + int64_t{first} * kPanel;
      run.rows = run.panels = 1;
      while (first + run.panels < product.panels && drowned(first + run.panels)) ++run.panels;
      run.block = numerics.block;
      std::fill_n(run.c.values, run.panels * kPanel, 0.0F);
      stages.fused(run);
      stages.add_outliers(run, outliers_.in(scratch), outliers);
      first += run.panels;
    }
  }
}

}  // namespace woq
