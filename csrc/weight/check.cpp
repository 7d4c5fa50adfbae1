#include "weight/check.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "weight/elements.h"

namespace woq {
namespace {

// Far above any address space, and low enough that sums of extents cannot overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 56;

bool extent_fits(int64_t size, int64_t stride) {
  int64_t extent = 0;
  return size <= 1 || (!__builtin_mul_overflow(size - 1, stride, &extent) && extent < kMaxExtent &&
                       extent > -kMaxExtent);
}

std::pair<intptr_t, intptr_t> address_range(const ConstMatrix& m) {
  const int64_t down = (m.rows - 1) * m.row_stride;
  const int64_t across = (m.cols - 1) * m.col_stride;
  const auto base = reinterpret_cast<intptr_t>(m.data);
  const int64_t size = size_of(m.dtype);
  return {base + size * (std::min<int64_t>(down, 0) + std::min<int64_t>(across, 0)),
          base + size * (std::max<int64_t>(down, 0) + std::max<int64_t>(across, 0) + 1)};
}

bool overlaps_itself(const Matrix& m) {
  if (m.rows == 0 || m.cols == 0) return false;
  if ((m.rows > 1 && m.row_stride == 0) || (m.cols > 1 && m.col_stride == 0)) return true;
  if (m.rows == 1 || m.cols == 1) return false;
  // The nearest two elements with one address are this many rows and columns apart.
  const int64_t divisor = std::gcd(m.row_stride, m.col_stride);
  return std::abs(m.col_stride) / divisor < m.rows && std::abs(m.row_stride) / divisor < m.cols;
}

}  // namespace

std::string shape_of(const ConstMatrix& matrix) {
  return "[" + std::to_string(matrix.rows) + ", " + std::to_string(matrix.cols) + "]";
}

void check_view(const char* name, const ConstMatrix& matrix) {
  if (!is_known(matrix.dtype)) {
    refuse(name, " has the unknown dtype ", static_cast<int>(matrix.dtype));
  }
  if (matrix.rows < 0 || matrix.cols < 0) {
    refuse(name, " has shape ", shape_of(matrix), "; sizes cannot be negative");
  }
  if (matrix.rows == 0 || matrix.cols == 0) return;
  if (matrix.data == nullptr) {
    refuse(name, " has shape ", shape_of(matrix), " but its data is null");
  }
  if (matrix.rows >= kMaxExtent || matrix.cols >= kMaxExtent ||
      !extent_fits(matrix.rows, matrix.row_stride) ||
      !extent_fits(matrix.cols, matrix.col_stride)) {
    refuse(name, " has shape ", shape_of(matrix), " and strides [", matrix.row_stride, ", ",
           matrix.col_stride, "], which overflow the address space");
  }
}

void check_output(const char* name, const Matrix& matrix) {
  check_view(name, matrix);
  if (overlaps_itself(matrix)) {
    refuse(name, " has shape ", shape_of(matrix), " and strides [", matrix.row_stride, ", ",
           matrix.col_stride, "], so its elements overlap; each needs its own address");
  }
}

void check_buffer(const char* name, const Matrix& buffer, const ConstMatrix& wanted,
                  const char* why) {
  check_output(name, buffer);
  if (buffer.rows != wanted.rows || buffer.cols != wanted.cols ||
      (wanted.present() && buffer.dtype != wanted.dtype)) {
    refuse(name, " is ", name_of(buffer.dtype), " ", shape_of(buffer), "; ", why, " ",
           name_of(wanted.dtype), " ", shape_of(wanted));
  }
}

void check_activation_type(const char* name, DType dtype) {
  if (!is_float(dtype) || dtype == DType::kFloat64) {
    refuse(name, " has dtype ", name_of(dtype), "; it must be float32, bfloat16 or float16");
  }
}

bool ranges_meet(const ConstMatrix& a, const ConstMatrix& b) {
  if (a.rows == 0 || a.cols == 0 || b.rows == 0 || b.cols == 0) return false;
  const auto [a_begin, a_end] = address_range(a);
  const auto [b_begin, b_end] = address_range(b);
  return a_begin < b_end && b_begin < a_end;
}

}  // namespace woq
