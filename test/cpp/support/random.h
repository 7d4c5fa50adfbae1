// Seeded draws that are the same with every compiler and standard library.
#ifndef WOQ_TEST_SUPPORT_RANDOM_H_
#define WOQ_TEST_SUPPORT_RANDOM_H_

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace woq::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) { state_ = bits(); }

  // SplitMix64.
  uint64_t bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  // Both ends are included, and under 2^32 apart.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(((bits() >> 32) * (high - low + 1)) >> 32);
  }

  bool one_in(int count) { return between(1, count) == 1; }

  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }

  // Nearly normal, with unit variance: the sum of four uniform draws.
  double bell() {
    const uint64_t z = bits();
    const uint64_t sum = (z & 0xFFFF) + ((z >> 16) & 0xFFFF) + ((z >> 32) & 0xFFFF) + (z >> 48);
    return (static_cast<double>(sum) - 131070) * (1 / 37837.2);
  }

  template <typename Range>
  auto pick(const Range& choices) {
    return std::begin(choices)[between(0, static_cast<int64_t>(std::size(choices)) - 1)];
  }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return pick<std::initializer_list<T>>(choices);
  }

 private:
  uint64_t state_;
};

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_RANDOM_H_
