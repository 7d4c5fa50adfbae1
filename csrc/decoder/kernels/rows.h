// The stages that work on one token's row.

// Calls fn(i, count) for each vector of `size` values. Only the last has fewer than kLanes.
template <typename Fn>
WOQ_INLINE void for_vectors(int64_t size, const Fn& fn) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) fn(i, std::integral_constant<int64_t, kLanes>{});
  if (i < size) fn(i, (size - i) % kLanes);
}

// Four sums, so that no multiply-add waits for the one before.
float dot(const std::byte* a, const std::byte* b, int64_t size, DType dtype) {
  VF sums[4] = {};
  with_type(dtype, [&](auto type) {
    int64_t done = 0;
    for (; done + 4 * kLanes <= size; done += 4 * kLanes) {
      WOQ_UNROLL
      for (int v = 0; v < 4; ++v) {
        const int64_t i = done + v * kLanes;
        sums[v] = multiply_add(type.read(a, i), type.read(b, i), sums[v]);
      }
    }
    for_vectors(size - done, [&](int64_t i, auto count) {
      sums[0] += type.read(a, done + i, count) * type.read(b, done + i, count);
    });
  });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

void rms_norm(const std::byte* x, const std::byte* weight, float epsilon, int64_t size,
              std::byte* out, DType dtype) {
  const float mean = dot(x, x, size, dtype) / static_cast<float>(size);
  const float scale = 1 / __builtin_sqrtf(mean + epsilon);
  with_type(dtype, [&](auto type) {
    for_vectors(size, [&](int64_t i, auto count) {
      type.write(out, i, count, type.read(x, i, count) * scale * type.read(weight, i, count));
    });
  });
}

void rotate(std::byte* x, int64_t heads, int64_t size, const std::byte* cos, const std::byte* sin,
            DType dtype) {
  const int64_t half = size / 2;
  with_type(dtype, [&](auto type) {
    for_vectors(half, [&](int64_t i, auto count) {
      const VF cosines[] = {type.read(cos, i, count), type.read(cos, half + i, count)};
      const VF sines[] = {type.read(sin, i, count), type.read(sin, half + i, count)};
      for (int64_t at = i; at < heads * size; at += size) {
        const VF first = type.read(x, at, count);
        const VF second = type.read(x, at + half, count);
        type.write(x, at, count, first * cosines[0] - second * sines[0]);
        type.write(x, at + half, count, second * cosines[1] + first * sines[1]);
      }
    });
  });
}

void gate(const float* gate, const float* up, int64_t size, std::byte* out, DType dtype) {
  with_type(dtype, [&](auto type) {
    for_vectors(size, [&](int64_t i, auto count) {
      const VF g = Fp32::read(gate, i, count);
      const VF decay = power_of_two(as<VF>(as<VU>(g) | 0x80000000U) * kLog2E);  // e^-|g|
      const VF silu = (g < 0.0F ? g * decay : g) / (decay + 1.0F);
      type.write(out, i, count, silu * Fp32::read(up, i, count));
    });
  });
}

void add(const float* values, const std::byte* residual, int64_t size, std::byte* out,
         DType dtype) {
  with_type(dtype, [&](auto type) {
    for_vectors(size, [&](int64_t i, auto count) {
      type.write(out, i, count, Fp32::read(values, i, count) + type.read(residual, i, count));
    });
  });
}
