// The operations of a loop. Each reads and writes whole vectors of fp32 or bf16. Any other operand
// goes through a buffer of fp32, so that no operation is compiled for each mix of types and
// strides.

// Four buffers take 16 KiB, half of the smallest L1.
constexpr int64_t kPieceFloats = 1024;
constexpr int64_t kPieceRows = 64;

// Rows of whole vectors, or with `uniform` of one float each. The stride counts bytes.
struct Rows {
  std::byte* data;
  int64_t stride;
  bool is_bf16 = false;
  bool uniform = false;
};

WOQ_INLINE Rows rows_of(float* data, int64_t stride) {
  return {reinterpret_cast<std::byte*>(data), stride * 4};
}

WOQ_INLINE int64_t float_bytes(const Strided& m) { return m.dtype == DType::kFloat32 ? 4 : 2; }
WOQ_INLINE bool has_dense_rows(const Strided& m) {
  return m.dtype <= DType::kFloat16 && m.col_stride == float_bytes(m);
}
WOQ_INLINE bool has_rows_to_load(const Strided& m) {
  return has_dense_rows(m) && m.dtype != DType::kFloat16;
}
WOQ_INLINE bool is_transposed(const Strided& m) {
  return m.dtype <= DType::kFloat16 && m.row_stride == float_bytes(m) &&
         m.col_stride > m.row_stride;
}

// A part of the matrices that fits a buffer, once its rows are padded to whole vectors.
struct Piece {
  int64_t row, col;
  int64_t rows, cols;

  int64_t padded() const { return (cols + kLanes - 1) / kLanes * kLanes; }
  std::byte* in(const Strided& m) const { return m.data + row * m.row_stride + col * m.col_stride; }

  bool is_whole_vectors_in(const Strided& m) const {
    return has_rows_to_load(m) && cols % kLanes == 0;
  }
  bool is_whole_squares_in(const Strided& m) const {
    return is_transposed(m) && rows % kLanes == 0 && cols % kLanes == 0;
  }
  Rows rows_in(const Strided& m) const {
    return {in(m), m.row_stride, m.dtype == DType::kBFloat16};
  }
};

// Calls fn(row, col) for each square of kLanes.
template <typename Fn>
WOQ_INLINE void for_squares(const Piece& piece, const Fn& fn) {
  for (int64_t row = 0; row < piece.rows; row += kLanes) {
    for (int64_t col = 0; col < piece.cols; col += kLanes) fn(row, col);
  }
}

// In registers, since a store for each value would cost more than all else.
template <int... kLane>
WOQ_INLINE VF gather(const std::byte* first, int64_t step, DType dtype,
                     std::integer_sequence<int, kLane...> /*lanes*/) {
  if (dtype == DType::kFloat32) return VF{load<float>(first + kLane * step)...};
  return as<VF>(VU{load<uint16_t>(first + kLane * step)...} << 16);
}

void read_rows(const Strided m, const Piece piece, float padding, float* to) {
  const std::byte* const first = piece.in(m);
  const int64_t padded = piece.padded();
  if (piece.is_whole_squares_in(m)) {
    return with_type(m.dtype, [&](auto type) {
      for_squares(piece, [&](int64_t row, int64_t col) {
        VF square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const std::byte* const column = first + (col + i) * m.col_stride;
          square[i] = type.read(column, row);
          prefetch_to_l2(column, 2 * kLineBytes);  // these are too many streams for the hardware
        }
        transpose_lanes(square);
        for (int i = 0; i < kLanes; ++i) store(to + (row + i) * padded + col, square[i]);
      });
    });
  }
  const bool by_vectors = has_dense_rows(m) || m.dtype <= DType::kBFloat16;
  const int64_t whole = by_vectors ? piece.cols / kLanes * kLanes : 0;
  for (int64_t row = 0; row < piece.rows; ++row, to += padded) {
    const std::byte* const from = first + row * m.row_stride;
    if (has_dense_rows(m)) {
      with_type(m.dtype, [&](auto type) {
        for (int64_t i = 0; i < whole; i += kLanes) store(to + i, type.read(from, i));
      });
    } else {
      for (int64_t i = 0; i < whole; i += kLanes) {
        store(to + i, gather(from + i * m.col_stride, m.col_stride, m.dtype,
                             std::make_integer_sequence<int, kLanes>{}));
      }
    }
    if (whole < padded) store(to + padded - kLanes, splat(padding));
    for (int64_t i = whole; i < piece.cols; ++i)
      to[i] = read_element(from + i * m.col_stride, m.dtype);
  }
}

Rows rows_to_read(const Strided& m, Piece piece, float padding, float* buffer) {
  if (piece.is_whole_vectors_in(m)) return piece.rows_in(m);
  if (m.row_stride == 0) piece.rows = 1;
  const int64_t step = m.row_stride == 0 ? 0 : 1;
  if (m.col_stride != 0 || piece.cols % kLanes != 0) {
    read_rows(m, piece, padding, buffer);
    return rows_of(buffer, step * piece.padded());
  }
  if (m.dtype == DType::kFloat32) return {piece.in(m), m.row_stride, false, true};
  for (int64_t row = 0; row < piece.rows; ++row) {
    buffer[row] = read_element(piece.in(m) + row * m.row_stride, m.dtype);
  }
  return {reinterpret_cast<std::byte*>(buffer), step * 4, false, true};
}

void write_rows(const float* from, const Piece piece, const Strided m) {
  std::byte* const first = piece.in(m);
  const int64_t padded = piece.padded();
  if (m.dtype == DType::kUInt8) {
    for (int64_t row = 0; row < piece.rows; ++row) {
      for (int64_t i = 0; i < piece.cols; ++i) {
        first[row * m.row_stride + i * m.col_stride] = std::byte{from[row * padded + i] != 0};
      }
    }
    return;
  }
  const int64_t dense = has_dense_rows(m) ? piece.cols / kLanes * kLanes : 0;
  with_type(m.dtype, [&](auto type) {
    if (piece.is_whole_squares_in(m)) {
      return for_squares(piece, [&](int64_t row, int64_t col) {
        VF square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = load<VF>(from + (row + i) * padded + col);
        transpose_lanes(square);
        for (int i = 0; i < kLanes; ++i)
          type.write(first + (col + i) * m.col_stride, row, square[i]);
      });
    }
    for (int64_t row = 0; row < piece.rows; ++row) {
      const float* const values = from + row * padded;
      std::byte* const to = first + row * m.row_stride;
      for (int64_t i = 0; i < dense; i += kLanes) type.write(to, i, load<VF>(values + i));
      for (int64_t i = dense; i < piece.cols; i += kLanes) {
        std::byte rounded[kVectorBytes];
        type.write(rounded, 0, load<VF>(values + i));
        for (int64_t lane = 0; lane < smaller<int64_t>(kLanes, piece.cols - i); ++lane) {
          __builtin_memcpy(to + (i + lane) * m.col_stride, rounded + lane * type.kBytes,
                           type.kBytes);
        }
      }
    }
  });
}

// One row of an operand. Without kMayBeBf16 it takes no branch for a vector.
template <bool kMayBeBf16>
class Row {
 public:
  // `held` is a vector's worth of memory, for a uniform row.
  WOQ_INLINE Row(const Rows& rows, int64_t row, VF& held)
      : data_(rows.data + row * rows.stride), kept_(rows.uniform ? 0 : -1), is_bf16_(rows.is_bf16) {
    if (!rows.uniform) return;
    held = splat(load<float>(data_));
    data_ = reinterpret_cast<const std::byte*>(&held);
  }

  WOQ_INLINE VF operator[](int64_t i) const {
    return kMayBeBf16 && is_bf16_ ? Bf16::read(data_, i) : Fp32::read(data_, i & kept_);
  }

 private:
  const std::byte* data_;
  int64_t kept_;  // the bits of an index that count
  bool is_bf16_;
};

// Loads of what `fn` does not use are compiled away.
template <bool kMayBeBf16, typename Fn>
WOQ_INLINE void map_rows(const Rows (&in)[3], int64_t rows, int64_t cols, const Rows out,
                         const Fn& fn) {
  const Rows first = in[0], second = in[1], third = in[2];
  VF held_a, held_b, held_c;
  for (int64_t row = 0; row < rows; ++row) {
    const Row<kMayBeBf16> a(first, row, held_a), b(second, row, held_b), c(third, row, held_c);
    std::byte* const to = out.data + row * out.stride;
    for (int64_t i = 0; i < cols; i += kLanes) {
      const VF result = fn(a[i], b[i], c[i]);
      kMayBeBf16&& out.is_bf16 ? Bf16::write(to, i, result) : Fp32::write(to, i, result);
    }
  }
}

template <bool kMayBeBf16>
void map(Operation operation, const Rows (&in)[3], int64_t rows, int64_t cols, const Rows& out) {
  const VF one = splat(1.0F);
#define WOQ_CASE(name, result)   \
  case Operation::name:          \
    return map_rows<kMayBeBf16>( \
        in, rows, cols, out,     \
        [&](VF a, [[maybe_unused]] VF b, [[maybe_unused]] VF c) { return result; })
  switch (operation) {
    WOQ_CASE(copy, a);
    WOQ_CASE(add, a + b);
    WOQ_CASE(subtract, a - b);
    WOQ_CASE(multiply, a * b);
    WOQ_CASE(divide, a / b);
    WOQ_CASE(multiply_add, a * b + c);  // rounded twice, as two operations are
    WOQ_CASE(maximum, maximum(a, b));
    WOQ_CASE(minimum, minimum(a, b));
    WOQ_CASE(less, a < b ? one : VF{});
    WOQ_CASE(less_equal, a <= b ? one : VF{});
    WOQ_CASE(equal, a == b ? one : VF{});
    WOQ_CASE(where, a != 0.0F ? b : c);
    WOQ_CASE(exp, exponential(a));
    WOQ_CASE(log, by_lane(a, [](float x) { return __builtin_logf(x); }));
    WOQ_CASE(log1p, by_lane(a, [](float x) { return __builtin_log1pf(x); }));
    WOQ_CASE(sqrt, square_root(a));
    WOQ_CASE(rsqrt, one / square_root(a));
    WOQ_CASE(sigmoid, sigmoid_times(a, one));
    WOQ_CASE(silu, sigmoid_times(a, a));
    WOQ_CASE(tanh, hyperbolic_tangent(a));
    WOQ_CASE(gelu, gelu(a));
    WOQ_CASE(gelu_tanh, gelu_by_tanh(a));
    default:
      break;
  }
#undef WOQ_CASE
}

class Computation {
 public:
  explicit Computation(const Elements& elements) : e_(elements) {
    bool in_place = e_.operation >= Operation::sum || has_rows_to_load(e_.out);
    for (int i = 0; i < e_.operand_count; ++i) {
      const Strided& m = e_.operands[i];
      reads_down_ |= is_transposed(m);
      in_place &= has_rows_to_load(m) || (m.col_stride == 0 && m.dtype == DType::kFloat32);
    }
    const bool transposes = reads_down_ || is_transposed(e_.out);
    const bool in_squares = transposes && e_.rows >= kLanes && e_.operation < Operation::sum;
    piece_cols_ = smaller(e_.cols, in_squares ? kPieceFloats / 16 : kPieceFloats);
    // In place, only a row's last partial vector goes through a buffer.
    const int64_t buffered = in_place ? kLanes : Piece{0, 0, 0, piece_cols_}.padded();
    piece_rows_ = smaller(kPieceRows, kPieceFloats / buffered);
  }

  // In the order of the operands' memory.
  void map_elements() {
    const int64_t band = reads_down_ ? e_.rows : piece_rows_;
    for (int64_t first = 0; first < e_.rows; first += band) {
      for (int64_t col = 0; col < e_.cols; col += cols_at(col)) {
        for (int64_t row = first; row < first + band; row += piece_rows_) {
          map_piece(piece_at(row, col));
        }
      }
    }
  }

  // `combine` takes a running result and the operands, and `merge` two results.
  template <typename Combine, typename Merge>
  void reduce(float start, const Combine& combine, const Merge& merge) {
    if (e_.out.row_stride == 0 && e_.out.col_stride != 0) return reduce_columns(start, combine);
    for (int64_t row = 0; row < e_.rows; row += piece_rows_) {
      const int64_t rows = piece_at(row, 0).rows;
      VF totals[kPieceRows];
      for (int64_t i = 0; i < rows; ++i) totals[i] = splat(start);
      for (int64_t col = 0; col < e_.cols; col += cols_at(col)) {
        const Piece piece = piece_at(row, col);
        read(piece, start);
        for (int64_t i = 0; i < rows; ++i) {
          totals[i] = merge(totals[i], reduce_row(i, piece.padded(), start, combine, merge));
        }
      }
      for (int64_t i = rows; i % kLanes != 0; ++i) totals[i] = splat(start);
      for (int64_t i = 0; i < rows; i += kLanes) {
        store(result_ + i, merge_lanes(totals + i, merge));
      }
      const Strided column{e_.out.data, 0, e_.out.row_stride, e_.out.dtype};
      write_rows(result_, {0, row, 1, rows}, column);
    }
  }

 private:
  // A row's last partial vector is a piece of its own.
  int64_t cols_at(int64_t col) const {
    const int64_t cols = smaller(piece_cols_, e_.cols - col);
    return cols > kLanes ? cols / kLanes * kLanes : cols;
  }

  Piece piece_at(int64_t row, int64_t col) const {
    return {row, col, smaller(piece_rows_, e_.rows - row), cols_at(col)};
  }

  // An absent operand is 1, so that a sum of a is a sum of a * b.
  void read(const Piece& piece, float padding) {
    for (int i = 0; i < 3; ++i) {
      in_[i] = i < e_.operand_count ? rows_to_read(e_.operands[i], piece, padding, buffers_[i])
                                    : Rows{reinterpret_cast<std::byte*>(&one_), 0, false, true};
    }
  }

  void map_piece(const Piece& piece) {
    read(piece, 1);
    const bool in_place = piece.is_whole_vectors_in(e_.out);
    const Rows out = in_place ? piece.rows_in(e_.out) : rows_of(result_, piece.padded());
    const bool has_bf16 = out.is_bf16 || in_[0].is_bf16 || in_[1].is_bf16 || in_[2].is_bf16;
    (has_bf16 ? map<true> : map<false>)(e_.operation, in_, piece.rows, piece.padded(), out);
    if (!in_place) write_rows(result_, piece, e_.out);
  }

  // Two results, so that an operation need not wait for the one before.
  template <typename Combine, typename Merge>
  WOQ_INLINE VF reduce_row(int64_t row, int64_t cols, float start, const Combine& combine,
                           const Merge& merge) {
    VF held_a, held_b;
    const Row<true> a(in_[0], row, held_a), b(in_[1], row, held_b);
    VF even = splat(start), odd = even;
    for (int64_t i = 0; i < cols; i += kLanes) {
      const VF next = combine(even, a[i], b[i]);
      even = odd;
      odd = next;
    }
    return merge(even, odd);
  }

  template <typename Combine>
  WOQ_INLINE void reduce_columns(float start, const Combine& combine) {
    for (int64_t col = 0; col < e_.cols; col += cols_at(col)) {
      const int64_t cols = piece_at(0, col).padded();
      for (int64_t i = 0; i < cols; i += kLanes) store(result_ + i, splat(start));
      for (int64_t row = 0; row < e_.rows; row += piece_rows_) {
        const Piece piece = piece_at(row, col);
        read(piece, start);
        int64_t i = 0;
        for (; i + 4 * kLanes <= cols; i += 4 * kLanes) add_rows<4>(i, piece.rows, combine);
        for (; i < cols; i += kLanes) add_rows<1>(i, piece.rows, combine);
      }
      write_rows(result_, {0, col, 1, piece_at(0, col).cols}, e_.out);
    }
  }

  template <int kVectors, typename Combine>
  WOQ_INLINE void add_rows(int64_t col, int64_t rows, const Combine& combine) {
    const Rows first = in_[0], second = in_[1];
    VF totals[kVectors];
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) totals[v] = load<VF>(result_ + col + v * kLanes);
    for (int64_t row = 0; row < rows; ++row) {
      VF held_a, held_b;
      const Row<true> a(first, row, held_a), b(second, row, held_b);
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[v] = combine(totals[v], a[col + v * kLanes], b[col + v * kLanes]);
      }
    }
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) store(result_ + col + v * kLanes, totals[v]);
  }

  float one_ = 1;
  bool reads_down_ = false;
  const Elements& e_;
  int64_t piece_cols_;
  int64_t piece_rows_;
  Rows in_[3];
  alignas(kLineBytes) float buffers_[3][kPieceFloats];
  alignas(kLineBytes) float result_[kPieceFloats];
};

void compute(const Elements& elements) {
  if (elements.operation == Operation::matrix_product) return compute_matrix<false>(elements);
  if (elements.operation == Operation::solve_lower) return compute_matrix<true>(elements);
  Computation computation(elements);
  if (elements.operation == Operation::sum) {
    computation.reduce(
        0, [](VF sum, VF a, VF b) { return multiply_add(a, b, sum); },
        [](VF a, VF b) { return a + b; });
  } else if (elements.operation == Operation::largest) {
    computation.reduce(
        kMinusInfinity, [](VF largest, VF a, VF /*b*/) { return maximum(largest, a); },
        [](VF a, VF b) { return maximum(a, b); });
  } else {
    computation.map_elements();
  }
}
