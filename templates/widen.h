// Brings x, the bias and the parameters of W to fp32.

template <typename Load>
WOQ_INLINE void widen_with(const std::byte* values, int64_t size, int64_t count, float* out,
                           Load load_vector) {
  for (int64_t i = 0; i < count; i += kStep) {
    WOQ_UNROLL
    for (int j = 0; j < kStep; j += kLanes) {
      store(out + i + j, load_vector(values + (i + j) * size));
    }
  }
}

template <typename Narrow>
WOQ_INLINE void widen_integers(const std::byte* values, int64_t count, float* out) {
  widen_with(values, sizeof(Narrow), count, out,
             [](const std::byte* from) { return to_float(load_widened<Narrow>(from)); });
}

template <typename Wide>
WOQ_INLINE void narrow_to_fp32(const std::byte* values, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<float>(load<Wide>(values + i * sizeof(Wide)));
  }
}

void widen(const std::byte* values, DType dtype, int64_t count, float* out) {
  switch (dtype) {
    case DType::kFloat32:
      return widen_with(values, 4, count, out,
                        [](const std::byte* from) { return load<VF>(from); });
    case DType::kBFloat16:
      return widen_with(values, 2, count, out, [](const std::byte* from) {
        return as<VU>(load_widened<uint16_t>(from)) << 16;
      });
    case DType::kFloat16:
      return widen_with(values, 2, count, out,
                        [](const std::byte* from) { return load_fp16(from); });
    case DType::kInt8:
      return widen_integers<int8_t>(values, count, out);
    case DType::kUInt8:
      return widen_integers<uint8_t>(values, count, out);
    case DType::kInt16:
      return widen_integers<int16_t>(values, count, out);
    case DType::kInt32:
      return widen_with(values, 4, count, out,
                        [](const std::byte* from) { return to_float(load<VI>(from)); });
    case DType::kInt64:
      return narrow_to_fp32<int64_t>(values, count, out);
    case DType::kFloat64:
      return narrow_to_fp32<double>(values, count, out);
  }
}

// A code is an fp32 exponent field, except that 0 is 2^-127, a subnormal, and 255 is NaN.
void widen_e8m0(const std::byte* codes, int64_t count, float* out) {
  widen_with(codes, 1, count, out, [](const std::byte* from) {
    const VI bits = larger(load_widened<uint8_t>(from) << 23, splat(1 << 22));
    return bits | (bits == 0x7F800000);
  });
}

// With the whole part in the integer sum, |code - whole| <= 2 |code - zero|, so nothing cancels.
void split_zeros(float* zeros, const float* scales, float* offsets, float default_zero,
                 int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const VF zero = load<VF>(zeros + i);
    const VF whole = to_float(round_to_int(smaller(larger(zero, splat(-128.0F)), splat(255.0F))));
    store(zeros + i, whole - default_zero);
    if (offsets != nullptr) {
      store(offsets + i, multiply_add(whole - zero, load<VF>(scales + i), load<VF>(offsets + i)));
    }
  }
}
