// Up to kMost objects that never move, made without allocating.
#ifndef WOQ_BASE_FEW_H_
#define WOQ_BASE_FEW_H_

#include <memory>
#include <new>
#include <utility>

namespace woq {

template <typename T, int kMost>
class Few {
 public:
  Few() {}  // NOLINT(modernize-use-equals-default): the union would delete it
  Few(const Few&) = delete;
  Few& operator=(const Few&) = delete;
  ~Few() { std::destroy(begin(), end()); }

  template <typename... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    T* const made = new (end()) T(std::forward<Arguments>(arguments)...);
    ++size_;
    return *made;
  }

  T* begin() { return items; }
  T* end() { return items + size_; }

 private:
  union {
    T items[kMost];
  };
  int size_ = 0;
};

}  // namespace woq

#endif  // WOQ_BASE_FEW_H_
