// The vocabulary on AVX2 with FMA and F16C. portable.h says what the shared operations mean.

static_assert(kLanes == 8);

WOQ_INLINE __m256i raw(VU v) { return as<__m256i>(v); }
WOQ_INLINE __m128i low_half(VI v) { return _mm256_castsi256_si128(as<__m256i>(v)); }
WOQ_INLINE __m128i high_half(VI v) { return _mm256_extracti128_si256(as<__m256i>(v), 1); }

// Adds to an accumulator. Given a chain of plain integer sums, GCC re-associates it, moves the
// accumulators from register to register, and spills.
WOQ_INLINE VU accumulate_int32(VU sum, VU v) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(v));
  return sum;
}

WOQ_INLINE VU accumulate_int16(VU sum, VU v) {
  asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(v));
  return sum;
}

WOQ_INLINE VF multiply_add(VF a, VF b, VF c) { return _mm256_fmadd_ps(a, b, c); }
WOQ_INLINE VI round_to_int(VF v) { return as<VI>(_mm256_cvtps_epi32(v)); }

// The two int16 products of each lane, summed into an int32.
WOQ_INLINE VU multiply_int16(VU a, VU b) { return as<VU>(_mm256_madd_epi16(raw(a), raw(b))); }

// The int16 product of each half lane, over 2^15, to the nearest integer. Ties go up.
WOQ_INLINE VU multiply_fractions(VU a, VU b) { return as<VU>(_mm256_mulhrs_epi16(raw(a), raw(b))); }

// The two uint8 x int8 products of each half lane, summed into an int16. It saturates.
WOQ_INLINE VU multiply_bytes(VU unsigned_bytes, VU signed_bytes) {
  return as<VU>(_mm256_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes)));
}

WOQ_INLINE VU byte_to_top(VU v, int i) {
  if (i == 0) return v << 24;
  if (i == 3) return v & 0xFF000000U;
  const VU first_bytes{0, 4, 8, 12, 0, 4, 8, 12};
  const VU control = ((first_bytes + static_cast<uint32_t>(i)) << 24) | 0x808080U;
  return as<VU>(_mm256_shuffle_epi8(raw(v), raw(control)));
}

WOQ_INLINE VU look_up_bytes(const int8_t* table, VU index) {
  const auto low = load<int64_t>(table);
  const auto high = load<int64_t>(table + 8);
  return as<VU>(_mm256_shuffle_epi8(_mm256_setr_epi64x(low, high, low, high), raw(index)));
}

WOQ_INLINE VF look_up_floats(const float* table, VU index) {
  const VF low = _mm256_permutevar8x32_ps(load<VF>(table), raw(index));
  const VF high = _mm256_permutevar8x32_ps(load<VF>(table + 8), raw(index));
  return _mm256_blendv_ps(low, high, as<VF>(index << 28));
}

// Replaces each half lane by the entry that its nibble i names. The entry's bytes are looked up
// apart, for nibbles i and i ^ 2 at once; the compiler shares that work between them.
WOQ_INLINE VU look_up_nibbles(const uint16_t (&table)[16], VU word, int i) {
  constexpr int8_t kEvenThenOdd[16] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  const __m256i order = _mm256_broadcastsi128_si256(load<__m128i>(kEvenThenOdd));
  const VU index = (as<VU>(_mm256_shuffle_epi8(raw(word), order)) >> (4 * (i % 2))) & 0x0F0F0F0FU;
  const auto look_up = [&](int shift) __attribute__((always_inline)) {
    uint64_t eights[2] = {};
    WOQ_UNROLL
    for (int j = 0; j < 16; ++j)
      eights[j / 8] |= uint64_t{(table[j] >> shift) & 0xFFU} << (j % 8 * 8);
    const auto low = static_cast<int64_t>(eights[0]);
    const auto high = static_cast<int64_t>(eights[1]);
    return _mm256_shuffle_epi8(_mm256_setr_epi64x(low, high, low, high), raw(index));
  };
  return as<VU>(i < 2 ? _mm256_unpacklo_epi8(look_up(0), look_up(8))
                      : _mm256_unpackhi_epi8(look_up(0), look_up(8)));
}

// Lane i gets lane index[i].
WOQ_INLINE VI permute_lanes(VI v, VI index) {
  return as<VI>(_mm256_permutevar8x32_epi32(as<__m256i>(v), as<__m256i>(index)));
}

WOQ_INLINE float sum_lanes(VF v) {
  __m128 sum = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
  return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
}

WOQ_INLINE int32_t sum_lanes(VI v) {
  __m128i sum = _mm_add_epi32(low_half(v), high_half(v));
  sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4E));
  return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xB1)));
}

WOQ_INLINE VF larger_magnitude(VF a, VF b) { return larger(magnitude_of(a), magnitude_of(b)); }
WOQ_INLINE VF smaller_magnitude(VF a, VF b) { return smaller(magnitude_of(a), magnitude_of(b)); }

WOQ_INLINE uint32_t lanes_below(VF a, VF b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

WOQ_INLINE int32_t largest_lane(VI v) {
  __m128i largest = _mm_max_epi32(low_half(v), high_half(v));
  largest = _mm_max_epi32(largest, _mm_shuffle_epi32(largest, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(largest, _mm_shuffle_epi32(largest, 0xB1)));
}

template <typename Narrow>
WOQ_INLINE VI load_widened(const std::byte* from) {
  if constexpr (sizeof(Narrow) == 2) {
    const auto v = load<__m128i>(from);
    return as<VI>(Narrow(-1) < 0 ? _mm256_cvtepi16_epi32(v) : _mm256_cvtepu16_epi32(v));
  } else {
    const __m128i v = _mm_cvtsi64_si128(load<int64_t>(from));
    return as<VI>(Narrow(-1) < 0 ? _mm256_cvtepi8_epi32(v) : _mm256_cvtepu8_epi32(v));
  }
}

WOQ_INLINE void store_halves(std::byte* to, VU v) {
  store(to, _mm_packus_epi32(low_half(as<VI>(v)), high_half(as<VI>(v))));
}

// Stores each lane, which is in range, as an int16_t or an int8_t.
template <typename Narrow>
WOQ_INLINE void store_narrowed(std::byte* to, VI v) {
  const __m128i halves = _mm_packs_epi32(low_half(v), high_half(v));
  if constexpr (sizeof(Narrow) == 2) {
    store(to, halves);
  } else {
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
  }
}

WOQ_INLINE VF load_fp16(const std::byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

WOQ_INLINE VU bytes_to_halves(VU v, int pair) {
  const VU first{0x04800080, 0x0C800880, 0x05800180, 0x0D800980,
                 0x04800080, 0x0C800880, 0x05800180, 0x0D800980};
  const VU control = first + 0x02000200U * static_cast<uint32_t>(pair);
  return as<VU>(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(raw(v), raw(control)), 0xD8));
}

WOQ_INLINE VF fp16_to_float(VU halves, int second) {
  return _mm256_cvtph_ps(second == 0 ? low_half(as<VI>(halves)) : high_half(as<VI>(halves)));
}

WOQ_INLINE void store_fp16(std::byte* to, VF v) {
  store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

// Rows r and r + 4 are joined as they are loaded, which leaves only in-lane shuffles.
WOQ_INLINE void load_transposed(const std::byte* from, int64_t stride, VU (&out)[kLanes]) {
  WOQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    __m256i rows[4];
    WOQ_UNROLL
    for (int r = 0; r < 4; ++r) {
      const std::byte* row = from + r * stride + 16 * half;
      rows[r] = _mm256_setr_m128i(load<__m128i>(row), load<__m128i>(row + 4 * stride));
    }
    const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]);
    const __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    const __m256i high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    out[4 * half] = as<VU>(_mm256_unpacklo_epi64(low01, low23));
    out[4 * half + 1] = as<VU>(_mm256_unpackhi_epi64(low01, low23));
    out[4 * half + 2] = as<VU>(_mm256_unpacklo_epi64(high01, high23));
    out[4 * half + 3] = as<VU>(_mm256_unpackhi_epi64(high01, high23));
  }
}

WOQ_INLINE void load_interleaved(const std::byte* from, int64_t stride, VU (&out)[kPanelVectors]) {
  __m256i rows[4];
  WOQ_UNROLL
  for (int r = 0; r < 4; ++r) {
    rows[r] = _mm256_broadcastsi128_si256(load<__m128i>(from + r * stride));
  }
  // Columns 0-3 and 8-11 go to the low half, 4-7 and 12-15 to the high half, two rows at a time.
  const __m256i interleave =
      _mm256_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15,  //
                       4, 0, 5, 1, 6, 2, 7, 3, 12, 8, 13, 9, 14, 10, 15, 11);
  __m256i pairs[2];
  WOQ_UNROLL
  for (int p = 0; p < 2; ++p) {
    const __m256i swapped = _mm256_shuffle_epi32(rows[2 * p + 1], 0xB1);
    pairs[p] = _mm256_shuffle_epi8(_mm256_blend_epi32(rows[2 * p], swapped, 0x5A), interleave);
  }
  out[0] = as<VU>(_mm256_unpacklo_epi16(pairs[0], pairs[1]));
  out[1] = as<VU>(_mm256_unpackhi_epi16(pairs[0], pairs[1]));
}
