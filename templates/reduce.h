// The outer reduction: sums partial results across parts, in order, a few vectors at a time.

template <DType kType>
void reduce_as(const float* const* parts, const float* weights, int32_t extent, int64_t count,
               void* out) {
  auto* to = static_cast<std::byte*>(out);
  const auto term = [&](int j, VF v) { return weights != nullptr ? v * weights[j] : v; };
  int64_t i = 0;
  for (; i + kPanel <= count; i += kPanel) {
    VF sums[kPanelVectors];
    WOQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      sums[v] = term(0, load<VF>(parts[0] + i + v * kLanes));
    }
    for (int j = 1; j < extent; ++j) {
      WOQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[v] += term(j, load<VF>(parts[j] + i + v * kLanes));
      }
    }
    WOQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      store_rounded<kType>(to + (i + v * kLanes) * kSizeOf<kType>, sums[v]);
    }
  }
  for (; i < count; ++i) {
    VF sum = term(0, splat(parts[0][i]));
    for (int j = 1; j < extent; ++j) sum += term(j, splat(parts[j][i]));
    store_first_rounded<kType>(to + i * kSizeOf<kType>, sum, 1);
  }
}

void reduce(const float* const* parts, const float* weights, int32_t extent, int64_t count,
            void* out, DType dtype) {
  const auto typed = dtype == DType::kFloat32    ? reduce_as<DType::kFloat32>
                     : dtype == DType::kBFloat16 ? reduce_as<DType::kBFloat16>
                                                 : reduce_as<DType::kFloat16>;
  typed(parts, weights, extent, count, out);
}
