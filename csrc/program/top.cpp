#include "program/top.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/parallel.h"
#include "base/refuse.h"
#include "plan/schedule.h"
#include "weight/elements.h"

namespace woq::program {
namespace {

struct Entry {
  float value;
  int64_t column;
};

// Which of two equal values wins is up to the algorithm, and a bf16 router has many ties. So this
// calls the standard algorithms that torch's CPU kernel does, for the same sizes.
void bring_forward(Entry* entries, int64_t size, int64_t wanted, bool sorted) {
  const auto ahead = [](const Entry& a, const Entry& b) {
    return a.value > b.value || (std::isnan(a.value) && !std::isnan(b.value));
  };
  if (wanted * 64 <= size)
    return std::partial_sort(entries, entries + wanted, entries + size, ahead);
  std::nth_element(entries, entries + wanted - 1, entries + size, ahead);
  if (sorted) std::sort(entries, entries + wanted - 1, ahead);
}

}  // namespace

void select_top(const ConstMatrix& x, bool sorted, const Matrix& values, const Matrix& columns,
                int threads) {
  if (values.cols > x.cols) refuse("a row of ", x.cols, " has no top ", values.cols);
  const int used = top_load(x.rows, x.cols).threads(threads);
  std::vector<Entry> all(used * x.cols);
  run_team(used, threads, [&](Teammate self) {
    Entry* const entries = &all[self.index * x.cols];
    const Span mine = share_of(x.rows, self.index, self.team_size);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      for (int64_t i = 0; i < x.cols; ++i) entries[i] = {load_float(x, row, i), i};
      bring_forward(entries, x.cols, values.cols, sorted);
      for (int64_t i = 0; i < values.cols; ++i) {
        store_float(values, row, i, entries[i].value);
        std::memcpy(address_of(columns, row, i), &entries[i].column, sizeof(int64_t));
      }
    }
  });
}

}  // namespace woq::program
