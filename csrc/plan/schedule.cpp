#include "plan/schedule.h"

#include <algorithm>

#include "base/rounding.h"

namespace woq {

int64_t remap(int64_t position, int64_t tiles, int domains, int64_t chunk) {
  if (domains == 1 || chunk == 0) return position;
  const int64_t domain = share_with(position, tiles, domains);
  const int64_t offset = position - share_of(tiles, domain, domains).begin;
  const int64_t dealt = tiles / (domains * chunk) * chunk;  // to each domain, in whole rounds
  if (offset < dealt) return (offset / chunk * domains + domain) * chunk + offset % chunk;
  const Span rest = share_of(tiles - dealt * domains, domain, domains);
  return dealt * domains + rest.begin + (offset - dealt);
}

int64_t count_split_tiles(const Plan& plan, int64_t tiles, int64_t sum_bytes) {
  if (plan.numerics.segments < 2) return 0;
  if (plan.split_every_tile) return tiles;
  if (!plan.split_k || plan.threads == 1) return 0;
  const int64_t last_wave = tiles <= plan.threads ? tiles : tiles % plan.threads;
  return std::min(last_wave, kSplitWorkspaceBytes / (plan.numerics.segments * sum_bytes));
}

Schedule::Schedule(const Plan& plan, const Machine& machine, int64_t tiles, int64_t sum_bytes)
    : tiles_(tiles),
      split_(count_split_tiles(plan, tiles, sum_bytes)),
      chunk_(plan.domain_chunk),
      segments_(plan.numerics.segments),
      workers_(plan.threads),
      domains_(std::clamp(machine.domains, 1, workers_)),
      nodes_(std::clamp(machine.nodes, 1, domains_)) {}

int64_t Schedule::tile_of(int64_t whole_task) const {
  const int64_t position = split_ == 0 ? whole_task : whole_task * tiles_ / (tiles_ - split_);
  return remap(position, tiles_, domains_, chunk_);
}

Schedule::Piece Schedule::piece_of(int64_t split_task) const {
  const int64_t slot = split_task / segments_;
  const int64_t position = ceil_div((slot + 1) * tiles_, split_) - 1;
  return {slot, remap(position, tiles_, domains_, chunk_),
          static_cast<int>(split_task % segments_)};
}

}  // namespace woq
