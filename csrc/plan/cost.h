// A model of the cycles that one core spends. It ranks plans; it does not predict times.
#ifndef WOQ_PLAN_COST_H_
#define WOQ_PLAN_COST_H_

#include <cstdint>

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

// The tiles of the first chunk of rows, as if the job were one layer.
struct TileGrid {
  TileGrid(const Problem& problem, const Plan& plan);

  int64_t count() const { return row_bands * column_bands; }

  int64_t rows;
  int64_t row_bands;
  int64_t column_bands;
  int64_t sum_bytes;  // of one segment of a tile
};

double convert_cycles(const Problem& problem, int64_t rows);

// For one tile over `depth` values of k.
double multiply_cycles(const Problem& problem, const Machine& machine, const Plan& plan,
                       int64_t rows, int64_t cols, int64_t depth);

// To pass sums between cores: once for each segment of a split tile, and once to add them all up.
double handover_cycles(int64_t rows, int64_t cols);

// From the first task of a chunk of rows to the end of its last.
double finish_cycles(const Problem& problem, const Machine& machine, const Plan& plan);

// The same if the work could be cut anywhere at no cost.
double ideal_cycles(const Problem& problem, const Machine& machine, const Plan& plan);

}  // namespace woq

#endif  // WOQ_PLAN_COST_H_
