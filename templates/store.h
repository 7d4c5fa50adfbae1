// Adds the bias and rounds, once, to the type of y.

template <DType kType>
constexpr int64_t kSizeOf = kType == DType::kFloat32 ? 4 : 2;  // NOLINT(*-readability-casting)

template <DType kType>
WOQ_INLINE void store_rounded(std::byte* to, VF v) {
  if constexpr (kType == DType::kFloat32) {
    store(to, v);
  } else if constexpr (kType == DType::kBFloat16) {
    store_halves(to, round_to_bf16(v));
  } else {
    store_fp16(to, v);
  }
}

template <DType kType>
WOQ_INLINE void store_first_rounded(std::byte* to, VF v, int64_t count) {
  std::byte whole[kVectorBytes];
  store_rounded<kType>(whole, v);
  __builtin_memcpy(to, whole, count * kSizeOf<kType>);
}

template <DType kType>
void store_as(const CTile& c, const float* bias, int64_t rows, int64_t cols, void* y, int64_t ldy) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = c.values + row * c.ldc;
    std::byte* to = static_cast<std::byte*>(y) + row * ldy * kSizeOf<kType>;
    const auto biased = [&](int64_t j) {
      return bias != nullptr ? load<VF>(from + j) + load<VF>(bias + j) : load<VF>(from + j);
    };
    int64_t j = 0;
    for (; j + kLanes <= cols; j += kLanes)
      store_rounded<kType>(to + j * kSizeOf<kType>, biased(j));
    if (j < cols) store_first_rounded<kType>(to + j * kSizeOf<kType>, biased(j), cols - j);
  }
}

void store_tile(const CTile& c, const float* bias, int64_t rows, int64_t cols, void* y, int64_t ldy,
                DType dtype) {
  const auto typed = dtype == DType::kFloat32    ? store_as<DType::kFloat32>
                     : dtype == DType::kBFloat16 ? store_as<DType::kBFloat16>
                                                 : store_as<DType::kFloat16>;
  typed(c, bias, rows, cols, y, ldy);
}
