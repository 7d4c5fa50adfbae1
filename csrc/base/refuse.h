// How bad input is reported.
#ifndef WOQ_BASE_REFUSE_H_
#define WOQ_BASE_REFUSE_H_

#include <sstream>
#include <stdexcept>

namespace woq {

template <typename... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace woq

#endif  // WOQ_BASE_REFUSE_H_
