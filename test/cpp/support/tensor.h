// A strided matrix that lies against an unmapped page, so that a stray access faults.
#ifndef WOQ_TEST_SUPPORT_TENSOR_H_
#define WOQ_TEST_SUPPORT_TENSOR_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "support/numbers.h"

namespace woq::test {

// The default is dense and row-major, and ends at the last byte before the unmapped page.
struct Placement {
  bool transposed = false;
  int step = 1;     // elements between neighbours in the inner dimension
  int padding = 0;  // elements after each run of the inner dimension
  // What multiplies each stride: 1, -1 to go backwards, or 0 to repeat one row or column.
  int row_sense = 1;
  int col_sense = 1;
  bool at_start = false;  // the unmapped page is before the data, not after it
  int gap = 0;            // bytes between the data and that page, for any alignment
};

class Tensor {
 public:
  Tensor() = default;  // an absent operand
  // Every byte starts as 0xFF, between the elements too: as a float, that is a NaN.
  Tensor(DType dtype, int64_t rows, int64_t cols, const Placement& placement = {});
  // Of the shape and type that a describe function gave, or absent if that is.
  static Tensor like(const ConstMatrix& shape, const Placement& placement = {}) {
    return shape.present() ? Tensor(shape.dtype, shape.rows, shape.cols, placement) : Tensor();
  }

  const Matrix& view() const { return view_; }
  bool present() const { return view_.present(); }
  int64_t rows() const { return view_.rows; }
  int64_t cols() const { return view_.cols; }
  DType dtype() const { return view_.dtype; }
  std::byte* data() const { return static_cast<std::byte*>(view_.data); }

  double get(int64_t row, int64_t col) const { return read_number(at(row, col), dtype()); }
  void set(int64_t row, int64_t col, double value) { write_number(at(row, col), dtype(), value); }

  void fill(double value);
  // Sets each element to value(row, col), in row-major order whatever the placement.
  template <typename Function>
  void generate(Function value) {
    for (int64_t row = 0; row < rows(); ++row) {
      for (int64_t col = 0; col < cols(); ++col) set(row, col, value(row, col));
    }
  }

  void poison();  // back to 0xFF
  bool is_poisoned() const;
  // The bits of each element as a double, in row-major order. All NaNs have the same.
  std::vector<uint64_t> bits() const;
  // Whether the bytes between and around the elements are still 0xFF.
  bool gaps_are_untouched() const;

 private:
  std::byte* at(int64_t row, int64_t col) const {
    return data() + (row * view_.row_stride + col * view_.col_stride) * bytes_of(dtype());
  }

  struct Pages;
  struct Recycle {
    void operator()(Pages* pages) const;
  };

  std::unique_ptr<Pages, Recycle> pages_;
  std::byte* watched_ = nullptr;  // the elements, and a margin at each end
  size_t watched_size_ = 0;
  Matrix view_;
};

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_TENSOR_H_
