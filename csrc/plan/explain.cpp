#include "plan/explain.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/names.h"
#include "base/rounding.h"
#include "plan/blocking.h"
#include "plan/cost.h"
#include "plan/numerics.h"
#include "plan/planner.h"
#include "plan/schedule.h"
#include "plan/sharing.h"
#include "plan/tuning.h"
#include "reduce_unroll.h"
#include "tables.h"

namespace woq {
namespace {

constexpr const char* kTuned = "timed fastest by `woqgemm tune`";

std::string counted(int64_t count, const std::string& noun) {
  return std::to_string(count) + ' ' + noun + (count == 1 ? "" : "s");
}

std::string kib(int64_t bytes) { return std::to_string(ceil_div(bytes, 1024)) + " KiB"; }
std::string percent(double part) { return std::to_string(std::lround(100 * part)) + '%'; }

class Explainer {
 public:
  Explainer(const Problem& problem, const Machine& machine, const Plan& plan)
      : problem_(problem),
        machine_(machine),
        plan_(plan),
        engine_(*plan.numerics.engine),
        usual_(plan.tuned ? default_plan(problem, machine) : plan),
        grid_(problem, plan),
        fused_(plan.mc <= plan.fused_rows && !engine_.has_own_loops()) {}

  std::string text() {
    engine();
    tile();
    blocking();
    buffer();
    loop_order();
    k_splits();
    unroll();
    threads();
    domains();
    weight();
    say("source", plan_.tuned ? "tuning table" : "cost model",
        plan_.tuned ? "it has an entry for this CPU, thread count, format and shape"
                    : "no tuned plan applies; `woqgemm tune` times the alternatives");
    return out_.str();
  }

 private:
  void weight() {
    const bool packed = problem_.storage == Storage::kPacked;
    const std::string groups = problem_.group_size == 0
                                   ? "one group a row"
                                   : "groups of " + std::to_string(problem_.group_size);
    say("weight",
        info_of(problem_.format).name + (", " + groups) + (packed ? ", packed" : ", in place"),
        packed      ? "its panels are read as they lie"
        : repacks() ? "a piece at a time is packed into scratch memory; `pack` would spare that"
                    : "its codes are multiplied where they lie; a packed one is faster");
  }

  bool repacks() const {
    return problem_.storage != Storage::kPacked &&
           !(fused_ && !problem_.reordered && reads_in_place(engine_, problem_.format));
  }

  void say(const char* item, const std::string& choice, const std::string& reason) {
    out_ << item << ": " << choice << "\n  " << reason << '\n';
  }

  // What keeps a faster engine of this machine from the problem, if anything does.
  std::string obstacle(const Engine& other) const {
    if (!machine_.has(other.isa) || other.products_per_cycle <= engine_.products_per_cycle ||
        !other.takes(problem_.format) || (problem_.has_zeros && !other.takes_zeros)) {
      return "";
    }
    if (!can_serve(other, problem_, machine_)) return " rounds more than is permitted";
    const int64_t least = least_rows(other, problem_, machine_);
    return problem_.m < least && least != kNoRowsPay ? " pays from " + counted(least, "row") : "";
  }

  void engine() {
    std::string reason = "the fastest that this CPU has and the precision permits";
    if (&engine_ != usual_.numerics.engine) {
      reason = kTuned;
    } else if (&engine_ != &choose_engine(problem_, machine_)) {
      reason = "the highest peak that `woqgemm tune` measured, of those that the precision permits";
    } else {
      const Engine* fastest = nullptr;
      for (const Engine& other : kEngines) {
        if (!obstacle(other).empty() &&
            (fastest == nullptr || other.products_per_cycle > fastest->products_per_cycle)) {
          fastest = &other;
        }
      }
      if (fastest != nullptr) reason += "; " + name_of(*fastest) + obstacle(*fastest);
    }
    if (problem_.batch_invariant) reason += "; batch_invariant keeps it for every M";
    say("engine", name_of(engine_), reason);
  }

  void tile() {
    if (fused_ && problem_.storage != Storage::kPacked && !repacks()) {
      say("tile", counted(plan_.mc, "row") + " x up to " + counted(plan_.nc, "column") + ", fused",
          "up to " + counted(plan_.fused_rows, "row") +
              " a tile, transposing the sums beats packing the codes");
      return;
    }
    const std::string limit =
        counted(block_for_caches(problem_, plan_.numerics, machine_).fused_rows, "row") + " a tile";
    say("tile",
        fused_ ? counted(plan_.mc, "row") + " x up to " +
                     counted(std::max(engine_.register_nr, engine_.nr), "column") +
                     (plan_.streams ? ", fused, streaming" : ", fused")
               : "Mr x Nr = " + std::to_string(engine_.mr) + " x " + std::to_string(engine_.nr),
        engine_.uses_tiles()
            ? "2 x 2 tiles of sums, 2 of x and 2 of weights fill the 8 tile registers"
        : engine_.folds()
            ? "its sums fill the registers; scales and offsets are folded into the buffer"
        : fused_ != (usual_.mc <= usual_.fused_rows) ? kTuned
        : fused_ ? "up to " + limit + ", decoding codes as they are multiplied is the faster"
                 : "its sums fill the registers; over " + limit + ", codes are decoded only once");
  }

  void blocking() {
    const Plan serial = block_for_caches(problem_, plan_.numerics, machine_);
    std::string reason = fused_
                             ? "a task streams its columns' codes once"
                             : "Kc fits one operand to L1; a band of x and two tiles of sums fit " +
                                   kib(machine_.l2_bytes) + " of L2";
    if (plan_.mc != usual_.mc || plan_.nc != usual_.nc || plan_.kc != usual_.kc) {
      reason = kTuned;
    } else if (plan_.mc != serial.mc || plan_.nc != serial.nc) {
      reason += "; cut down from " + std::to_string(serial.mc) + " x " + std::to_string(serial.nc) +
                " so that the threads end together";
    }
    std::string choice = "Mc=" + std::to_string(plan_.mc) + " Nc=" + std::to_string(plan_.nc) +
                         " Kc=" + std::to_string(plan_.kc) + ", " + counted(grid_.count(), "tile");
    if (grid_.rows < problem_.m) choice += " for each " + counted(grid_.rows, "row");
    say("blocking", choice, reason);
  }

  void buffer() {
    const bool vertical = plan_.order == kernel::LoopOrder::kVertical;
    const int copies = engine_.uses_tiles() && !engine_.folds_to_integers() ? 2 : 1;
    const int64_t columns = fused_ ? 0 : int64_t{copies} * (vertical ? engine_.nr : plan_.nc);
    const int64_t bytes = columns * plan_.kc * engine_.value_bytes;
    say("buffer",
        std::to_string(bytes) + " bytes, " +
            percent(static_cast<double>(bytes) / static_cast<double>(machine_.l1_bytes)) + " of " +
            kib(machine_.l1_bytes) + " of L1",
        fused_      ? "the decoded weights never leave the registers"
        : !vertical ? "Kc x Nc decoded weights, which wait in L2"
        : copies == 2
            ? "two of Kc x Nr decoded weights: one is filled while the other is multiplied"
            : "Kc x Nr decoded weights, beside the rows of x that pass through");
  }

  void loop_order() {
    say("loop order", name_of(plan_.order),
        plan_.order != usual_.order ? kTuned
        : fused_ && problem_.storage == Storage::kColumns && !repacks()
            ? "N is innermost, so each row of codes is one stream"
        : fused_ ? "K is innermost, so the codes are read in order"
        : plan_.order == kernel::LoopOrder::kVertical
            ? "one decoded tile of weights stays in L1 for all the rows of the band"
            : "a few rows of x stay in L1 while the decoded tiles pass");
  }

  std::string why_split(bool split) const {
    if (plan_.split_k != usual_.split_k) return kTuned;
    if (plan_.numerics.segments < 2) return "K is one segment, and cuts within one change the bits";
    if (plan_.threads == 1) return "there is one thread";
    Plan other = plan_;
    other.split_k = !split;
    const std::string load =
        counted(grid_.count(), "tile") + " on " + counted(plan_.threads, "thread");
    if (!split && count_split_tiles(other, grid_.count(), grid_.sum_bytes) == 0) {
      return grid_.count() % plan_.threads == 0 ? load + " fill every wave"
                                                : "one tile's sums would not fit the workspace";
    }
    const double ratio =
        finish_cycles(problem_, machine_, other) / finish_cycles(problem_, machine_, plan_);
    if (!split) return "for " + load + ", splitting would save under " + percent(kLeastSplitGain);
    return load + " would take " + percent(ratio - 1) + " longer whole; the bits are the same";
  }

  void k_splits() {
    const int64_t split = count_split_tiles(plan_, grid_.count(), grid_.sum_bytes);
    const int segments = plan_.numerics.segments;
    say("K splits",
        split == 0 ? "none"
                   : std::to_string(segments) + " for " + std::to_string(split) + " of " +
                         counted(grid_.count(), "tile") + ", in " +
                         kib(split * segments * grid_.sum_bytes) + " of workspace",
        why_split(split != 0));
  }

  void unroll() {
    const int segments = plan_.numerics.segments;
    const bool split = count_split_tiles(plan_, grid_.count(), grid_.sum_bytes) != 0;
    const int parts = kernel::reduction_unroll(split ? segments : 2);
    const bool tiles = engine_.uses_tiles();
    const int step = tiles ? kernel::kLineBytes / engine_.value_bytes : kernel::kStep;
    std::string reason = tiles ? "a row of a tile holds that many, or a shorter group"
                               : "every group and depth is a multiple of that";
    std::string choice = std::to_string(step) + " values of k";
    if (segments > 1) {
      choice += "; " + counted(parts, "part") + " in the reduction";
      reason +=
          !split ? "; each segment joins the total as soon as it is done"
                 : std::string(segments % parts == 0 ? "; it divides " : "; none near divides ") +
                       counted(segments, "segment") + ", within a budget of " +
                       counted(kernel::kMaxUnroll, "register");
    }
    say("unroll", choice, reason);
  }

  void threads() {
    const int most = available_threads(problem_, machine_);
    const Plan serial = block_for_caches(problem_, plan_.numerics, machine_);
    say("threads", std::to_string(plan_.threads) + " of " + std::to_string(problem_.threads),
        plan_.threads != usual_.threads     ? kTuned
        : plan_.threads == problem_.threads ? "all that the caller allows"
        : plan_.threads == most ? "the affinity mask, the cgroup's quota or the CPU allows no more"
        : plan_.threads == affordable_threads(problem_, machine_, serial)
            ? "more would cost more to wake than they save"
            : "more would not end the last wave of tasks sooner");
  }

  void domains() {
    const int used = Schedule(plan_, machine_, grid_.count(), grid_.sum_bytes).domains();
    std::string choice = std::to_string(used) + " of " + std::to_string(machine_.domains) +
                         ", on " + counted(machine_.nodes, "NUMA node");
    if (used > 1) {
      const int64_t share = ceil_div(grid_.count(), used);
      choice +=
          ", in chunks of " + counted(plan_.domain_chunk != 0 ? plan_.domain_chunk : share, "tile");
    }
    say("domains", choice,
        plan_.domain_chunk != usual_.domain_chunk ? kTuned
        : used > 1 ? "tiles that read the same weights or rows of x share an L3 of " +
                         kib(machine_.l3_bytes) + "; idle threads take the nearest work first"
                   : "the threads share one last cache");
  }

  const Problem& problem_;
  const Machine& machine_;
  const Plan& plan_;
  const Engine& engine_;
  Plan usual_;  // without the table's entry
  TileGrid grid_;
  bool fused_;
  std::ostringstream out_;
};

}  // namespace

std::string summarize_plan(const Problem& problem, const Plan& plan) {
  std::ostringstream line;
  line << info_of(problem.format).name << " M=" << problem.m << " N=" << problem.n
       << " K=" << problem.depth << ' ' << name_of(*plan.numerics.engine)
       << (plan.mc <= plan.fused_rows ? " fused" : " buffer") << " Mc=" << plan.mc
       << " Nc=" << plan.nc << " Kc=" << plan.kc
       << (plan.order == kernel::LoopOrder::kHorizontal ? " horizontal" : "")
       << (plan.split_k ? " split-K" : "") << " threads=" << plan.threads
       << (plan.tuned ? " tuned" : "");
  return line.str();
}

std::string explain_plan(const Problem& problem, const Machine& machine, const Plan& plan) {
  return Explainer(problem, machine, plan).text();
}

}  // namespace woq
