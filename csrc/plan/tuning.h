// The tuning table: what `woqgemm tune` measured on one model of CPU. It is never trusted. A choice
// that is out of range, or that the problem does not permit, leaves the default plan in place.
#ifndef WOQ_PLAN_TUNING_H_
#define WOQ_PLAN_TUNING_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "plan/machine.h"
#include "plan/plan.h"

namespace woq {

inline constexpr int kTuningVersion = 1;

// Of Mc and Nc. It bounds the scratch memory that a table can ask for.
inline constexpr int32_t kMaxTileSide = 1024;

// The part of a Plan that a table may choose. The rest follows from the problem.
struct Choices {
  const Engine* engine;
  int32_t mc;
  int32_t nc;
  int32_t kc;
  bool fused;
  kernel::LoopOrder order;
  bool split_k;
  int threads;
  int32_t domain_chunk;
  int32_t prefetch;                            // 0 is the target's, as in a table that has none
  std::optional<bool> streams = std::nullopt;  // likewise
};

bool operator==(const Choices& a, const Choices& b);
Choices choices_of(const Plan& plan);
bool is_in_range(const Choices& choices);

// Nothing, if the choices are out of range or their engine may not serve the problem.
std::optional<Plan> plan_from(const Choices& choices, const Problem& problem,
                              const Machine& machine);

struct TuningTable {
  // Threads, format, group size, M, N, depth, and the engine of the default plan, which stands for
  // the types, the precision and the instruction sets that are allowed.
  using Key = std::tuple<int64_t, Format, int64_t, int64_t, int64_t, int64_t, const Engine*>;

  // Only packed weights are tuned.
  const Choices* find(const Problem& problem, int threads, const Engine& default_engine) const;

  // 0 if it was not measured.
  double peak_of(const Engine& engine) const;

  std::map<Key, Choices> plans;
  std::map<const Engine*, double> peaks;  // MFLOP/s of one core
  std::string complaint;                  // about the first entry that was left out
};

// The entries for `cpu`. Throws std::invalid_argument if the text is no table of this version.
TuningTable parse_tuning_table(std::string_view text, std::string_view cpu);

}  // namespace woq

#endif  // WOQ_PLAN_TUNING_H_
