// Brings x, the bias and the parameters of W to fp32.

template <typename Load>
WOQ_INLINE void widen_with(const std::byte* values, int64_t size, int64_t count, float* out,
                           Load load_vector) {
  int64_t i = 0;
  const auto take = [&](int step) __attribute__((always_inline)) {
    for (; i + step <= count; i += step) {
      WOQ_UNROLL
      for (int j = 0; j < step; j += kLanes)
        store(out + i + j, load_vector(values + (i + j) * size));
    }
  };
  take(8 * kLanes);
  take(kStep);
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

WOQ_INLINE VF load_unsigned(const std::byte* from) { return to_float(load_widened<uint8_t>(from)); }

// Seven bits to the left, an E4M3 is the half of 2^-8 times its value, unless it is NaN.
WOQ_INLINE VF load_e4m3(const std::byte* from) {
  const VU bits = as<VU>(load_widened<int8_t>(from)) << 7;
  std::byte halves[2 * kLanes];
  store_halves(halves, bits & 0xBF80U);
  return as<VF>(as<VI>(load_fp16(halves) * 0x1p8F) | ((bits & 0x3F80U) == 0x3F80U));
}

// Calls fn(at, the block's scale, the block's offset) for each vector of [groups][kPanel].
template <bool kOffsets, typename Fn>
WOQ_INLINE void for_each_sub_group(const BlockScales& from, int64_t groups, Fn fn) {
  int64_t end = from.groups_per_block - from.skipped;
  for (int64_t group = 0, at = 0; group < groups; end += from.groups_per_block) {
    VF scale[kPanelVectors];
    VF offset[kPanelVectors] = {};
    WOQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v, at += 2 * kLanes) {
      scale[v] = load_fp16(from.scales + at);
      if constexpr (kOffsets) offset[v] = load_fp16(from.offsets + at);
    }
    const int64_t last = smaller(end, groups);
    for (; group + 8 <= last; group += 8) {
      WOQ_UNROLL
      for (int i = 0; i < 8 * kPanelVectors; ++i) {
        fn(group * kPanel + i * kLanes, scale[i % kPanelVectors], offset[i % kPanelVectors]);
      }
    }
    for (; group < last; ++group) {
      WOQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) fn(group * kPanel + v * kLanes, scale[v], offset[v]);
    }
  }
}

void widen_blocks(const BlockScales& parts, int64_t groups, float* scales, float* offsets) {
  const BlockScales from = parts;  // a copy, which no store can change
  const VF zero = splat(from.decoder_zero);
  const auto store_pair = [&](int64_t at, VF scale, VF offset) {
    store(scales + at, scale);
    store(offsets + at, multiply_add(scale, zero, offset));
  };
  switch (from.scheme) {
    case ScaleScheme::kHalfPairs:
      for (int64_t at = 0; at < groups * kPanel; at += kLanes) {
        store_pair(at, load_fp16(from.scales + 2 * at), load_fp16(from.offsets + 2 * at));
      }
      return;
    case ScaleScheme::kBytes:
      return for_each_sub_group<false>(from, groups, [&](int64_t at, VF scale, VF /*offset*/) {
        store(scales + at, scale * to_float(load_widened<int8_t>(from.sub_scales + at)));
      });
    case ScaleScheme::kBytePairs:
      return for_each_sub_group<true>(from, groups, [&](int64_t at, VF scale, VF offset) {
        store_pair(at, scale * load_unsigned(from.sub_scales + at),
                   -offset * load_unsigned(from.sub_offsets + at));
      });
    case ScaleScheme::kNibblePairs:
      return for_each_sub_group<true>(from, groups, [&](int64_t at, VF scale, VF offset) {
        const VI both = load_widened<uint8_t>(from.sub_scales + at);
        store_pair(at, scale * to_float(both & 15), -offset * to_float(both >> 4));
      });
    case ScaleScheme::kE4m3: {
      float rows[kPanel];
      widen(from.scales, from.row_dtype, kPanel, rows);
      for (int64_t at = 0; at < groups * kPanel; at += kPanel) {
        WOQ_UNROLL
        for (int j = 0; j < kPanel; j += kLanes) {
          store(scales + at + j, load<VF>(rows + j) * load_e4m3(from.sub_scales + at + j));
        }
      }
      return;
    }
    default:
      return widen(from.scales, DType::kFloat16, groups * kPanel, scales);
  }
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
