#include "runtime/sum_check.h"

#include <algorithm>

#include "base/registry.h"

namespace woq {
namespace {

using kernel::kPanel;
using kernel::RowCheck;
using kernel::Suspect;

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
  const Plan& plan = setup.plan;
  if (!plan.numerics.checks_sums) return;
  stages_ = built_multiply_stages(fp32_beside(*plan.numerics.engine), setup.problem.format)->check;
  rows_ = per_thread.add<int32_t>(plan.mc);
  tops_ = per_thread.add<float>(plan.nc);
  suspects_ = per_thread.add<Suspect>(int64_t{plan.mc} * (plan.nc / kPanel));
  widened_ = per_thread.add<float>(plan.numerics.segment);
}

void SumCheck::mend(int64_t job_row, int64_t chunk_row, const WeightReader& reader,
                    const WeightPiece& piece, kernel::Product product, bool gathered,
                    std::byte* scratch) const {
  if (stages_ == nullptr) return;
  const RowCheck* const checks = x_.checks(chunk_row, piece.segment);
  float* const tops = tops_.in(scratch);
  Suspect* const suspects = suspects_.in(scratch);
  // Reading 64 weights of each column costs as much as steps 1 and 2 for so many rows. A fold has
  // higher floors, so more of its sums reach step 2.
  const int32_t scan_rows = !gathered ? INT32_MAX : setup_.plan.numerics.engine->folds() ? 5 : 16;
  int32_t count =
      stages_->find_suspects(product, checks, scan_rows, rows_.in(scratch), tops, suspects);
  if (count != 0 && !gathered) {
    constexpr int32_t kFirstSamples = 4;
    const int32_t k_bits = kernel::sample_k_bits(product.depth);
    for (const Suspect* suspect = suspects; suspect != suspects + count; ++suspect) {
      for (int32_t i = 0; i < kFirstSamples; ++i) {
        reader.read_one_code(piece, suspect->panel, checks[suspect->row].samples[i] & k_bits,
                             scratch, product.b);
      }
    }
    count = stages_->clear_suspects(product, checks, tops, kFirstSamples, suspects, count);
    if (count != 0) reader.read_codes(piece, 0, product.depth, scratch, product.b);
  }
  if (count == 0) return;
  count = stages_->clear_suspects(product, checks, tops, RowCheck::kSamples, suspects, count);
  if (count == 0) return;

  // By row, so that each row of x is read once.
  std::sort(suspects, suspects + count, [](Suspect a, Suspect b) { return a.row < b.row; });
  float* const x = widened_.in(scratch);
  for (int32_t i = 0; i < count; ++i) {
    const int32_t row = suspects[i].row;
    if (i == 0 || row != suspects[i - 1].row) read_x(setup_, job_row + row, piece.segment, x);
    if (i + 1 < count && suspects[i + 1].row != row)
      prefetch_x(setup_, job_row + suspects[i + 1].row, piece.segment);
    stages_->recompute(product, x, checks[row], tops, suspects[i]);
  }
}

}  // namespace woq
