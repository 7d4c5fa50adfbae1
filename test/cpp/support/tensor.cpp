#include "support/tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <new>

namespace woq::test {
namespace {

bool all_poison(const std::byte* bytes, size_t size) {
  if (size == 0) return true;
  return bytes[0] == std::byte{0xFF} && std::memcmp(bytes, bytes + 1, size - 1) == 0;
}

}  // namespace

// 2^order pages, with an unmapped one at each end. They are reused, since mapping them anew would
// cost more than a small case does.
struct Tensor::Pages {
  std::byte* begin;
  size_t size;
  int order;
  Pages* next_free;

  static inline std::mutex mutex;
  static inline std::array<Pages*, 48> free_lists{};

  static Pages* take(size_t bytes) {
    static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    int order = 0;
    while ((page << order) < bytes) ++order;
    const std::scoped_lock lock(mutex);
    if (Pages* pages = free_lists[order]) {
      free_lists[order] = pages->next_free;
      return pages;
    }
    const size_t size = page << order;
    void* mapping = mmap(nullptr, size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    std::byte* begin = static_cast<std::byte*>(mapping) + page;
    if (mprotect(begin, size, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
    return new Pages{begin, size, order, nullptr};
  }
};

void Tensor::Recycle::operator()(Pages* pages) const {
  const std::scoped_lock lock(Pages::mutex);
  pages->next_free = Pages::free_lists[pages->order];
  Pages::free_lists[pages->order] = pages;
}

Tensor::Tensor(DType dtype, int64_t rows, int64_t cols, const Placement& placement) {
  constexpr int64_t kMargin = 128;
  const int64_t inner = placement.step;
  const int64_t outer = (placement.transposed ? rows : cols) * inner + placement.padding;
  const int64_t row_stride = (placement.transposed ? inner : outer) * placement.row_sense;
  const int64_t col_stride = (placement.transposed ? outer : inner) * placement.col_sense;

  int64_t before = 0;  // bytes of data below element (0, 0)
  int64_t span = 0;
  if (rows > 0 && cols > 0) {
    span = bytes_of(dtype);
    for (const int64_t reach : {(rows - 1) * row_stride, (cols - 1) * col_stride}) {
      span += std::abs(reach) * bytes_of(dtype);
      before += std::max<int64_t>(-reach, 0) * bytes_of(dtype);
    }
  }

  watched_size_ = placement.gap + span + kMargin;
  pages_.reset(Pages::take(watched_size_));
  watched_ = pages_->begin + (placement.at_start ? 0 : pages_->size - watched_size_);
  std::byte* lowest = watched_ + (placement.at_start ? placement.gap : kMargin);
  view_ = Matrix(lowest + before, dtype, rows, cols, row_stride, col_stride);
  poison();
}

void Tensor::fill(double value) {
  generate([value](int64_t, int64_t) { return value; });
}

void Tensor::poison() { std::memset(watched_, 0xFF, watched_size_); }

bool Tensor::is_poisoned() const { return all_poison(watched_, watched_size_); }

std::vector<uint64_t> Tensor::bits() const {
  std::vector<uint64_t> result;
  result.reserve(rows() * cols());
  for (int64_t row = 0; row < rows(); ++row) {
    for (int64_t col = 0; col < cols(); ++col) {
      const double value = std::isnan(get(row, col)) ? kNan : get(row, col);
      result.push_back(read_as<uint64_t>(&value));
    }
  }
  return result;
}

bool Tensor::gaps_are_untouched() const {
  std::vector<std::byte> copy(watched_, watched_ + watched_size_);
  for (int64_t row = 0; row < rows(); ++row) {
    for (int64_t col = 0; col < cols(); ++col) {
      std::memset(&copy[at(row, col) - watched_], 0xFF, bytes_of(dtype()));
    }
  }
  return all_poison(copy.data(), copy.size());
}

}  // namespace woq::test
