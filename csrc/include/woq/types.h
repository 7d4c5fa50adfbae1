// Element types, options and strided views that the whole API shares.
#ifndef WOQ_TYPES_H_
#define WOQ_TYPES_H_

#include <cstdint>

#define WOQ_API __attribute__((visibility("default")))

namespace woq {

// Packed weights and exported programs hold the numbers of these enumerations: they never change.
enum class DType : int32_t {
  kFloat32 = 0,
  kBFloat16 = 1,
  kFloat16 = 2,
  kFloat64 = 3,
  kInt8 = 4,
  kUInt8 = 5,
  kInt16 = 6,
  kInt32 = 7,
  kInt64 = 8,
};

enum class Format : int32_t {
  kInt8 = 0,
  kInt4 = 1,
  kMxfp4 = 2,
  kNf4 = 3,
  kQ4_0 = 4,
  kQ4_1 = 5,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 9,
  kQ3_K = 10,
  kQ4_K = 11,
  kQ5_K = 12,
  kQ6_K = 13,
  kIq4_Nl = 14,
  kIq4_Xs = 15,
  kFp8 = 16,
  kNvfp4 = 17,
  kInt2 = 18,
  kInt3 = 19,
};

// What may be rounded. It is a permission: a more exact arithmetic may always serve it.
enum class Precision : int32_t {
  kAuto = 0,   // no more error than one rounding to the finer of the types of x and y
  kExact = 1,  // fp32 operations only
  kInt16 = 2,  // x to 16-bit integers, with a scale a block
  kInt8 = 3,   // x to 8-bit integers, with a scale a block
  kBf16 = 4,   // what kAuto may round when x is bf16, whatever the type of x
};

// The largest N, and the largest K, of a weight.
inline constexpr int64_t kMaxFeatures = int64_t{1} << 24;

// A view of memory that the caller owns. Strides count elements; they may be zero or negative, and
// the data needs no alignment. A default-constructed view stands for an absent operand.
template <typename Void>
struct BasicMatrix {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  constexpr BasicMatrix() = default;
  constexpr BasicMatrix(Void* data, DType dtype, int64_t rows, int64_t cols, int64_t row_stride,
                        int64_t col_stride)
      : data(data),
        dtype(dtype),
        rows(rows),
        cols(cols),
        row_stride(row_stride),
        col_stride(col_stride) {}

  // Row-major and dense.
  constexpr BasicMatrix(Void* data, DType dtype, int64_t rows, int64_t cols)
      : BasicMatrix(data, dtype, rows, cols, cols, 1) {}

  // A writable view is also a readable one.
  template <typename Other>
  constexpr BasicMatrix(const BasicMatrix<Other>& other)
      : BasicMatrix(other.data, other.dtype, other.rows, other.cols, other.row_stride,
                    other.col_stride) {}

  constexpr bool present() const { return data != nullptr || rows != 0 || cols != 0; }
};

using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;

}  // namespace woq

#endif  // WOQ_TYPES_H_
