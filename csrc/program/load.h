// How a step that is not a product divides among threads.
#ifndef WOQ_PROGRAM_LOAD_H_
#define WOQ_PROGRAM_LOAD_H_

#include <algorithm>
#include <cstdint>

#include "base/team.h"

namespace woq::program {

struct Load {
  int64_t tasks = 1;
  int64_t operations = 0;  // on one value each; a core does about four in a cycle

  // A thread's share must outlast handing it over: a microsecond in a team, or four in a new
  // region.
  int threads(int most, bool in_team = Team::current() != nullptr) const {
    const int64_t least = in_team ? int64_t{1} << 14 : int64_t{1} << 16;
    return static_cast<int>(std::clamp<int64_t>(std::min(tasks, operations / least), 1, most));
  }
};

}  // namespace woq::program

#endif  // WOQ_PROGRAM_LOAD_H_
