// Where the tuning table is kept, and reading it. python/woqgemm/tuning/table.py writes it.
#ifndef WOQ_HOST_TUNING_FILE_H_
#define WOQ_HOST_TUNING_FILE_H_

#include <memory>
#include <string>

#include "plan/tuning.h"

namespace woq {

// In WOQGEMM_CACHE_DIR, or else the user's cache folder. Empty if the user has none.
std::string tuning_path();

struct TuningFile {
  std::shared_ptr<const TuningTable> table;  // null if there is none, or it is of no use
  std::string warning;                       // empty if all is well
};

TuningFile read_tuning_file(const std::string& path, const std::string& cpu);

}  // namespace woq

#endif  // WOQ_HOST_TUNING_FILE_H_
