// Environment variables.
#ifndef WOQ_BASE_ENVIRONMENT_H_
#define WOQ_BASE_ENVIRONMENT_H_

#include <cstdlib>
#include <string>

namespace woq {

// Empty if it is not set.
inline std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

}  // namespace woq

#endif  // WOQ_BASE_ENVIRONMENT_H_
