// The vocabulary on AVX-512 F, BW, DQ and VL. portable.h and avx2.h say what the operations mean.
// Packing and storing are bound by memory, so they stay with AVX2.

static_assert(kLanes == 16);

// The unmasked intrinsics of GCC 12 warn of an uninitialized variable of their own. With every lane
// selected, the zero-masking ones compile to the same instructions.
constexpr __mmask16 kAllLanes = 0xFFFF;

WOQ_INLINE __m512i raw(VU v) { return as<__m512i>(v); }

WOQ_INLINE VU accumulate_int32(VU sum, VU v) {
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(v));
  return sum;
}

WOQ_INLINE VU accumulate_int16(VU sum, VU v) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(v));
  return sum;
}

WOQ_INLINE VF multiply_add(VF a, VF b, VF c) { return _mm512_fmadd_ps(a, b, c); }
WOQ_INLINE VI round_to_int(VF v) { return as<VI>(_mm512_maskz_cvtps_epi32(kAllLanes, v)); }

WOQ_INLINE VU multiply_int16(VU a, VU b) { return as<VU>(_mm512_madd_epi16(raw(a), raw(b))); }

WOQ_INLINE VU multiply_fractions(VU a, VU b) { return as<VU>(_mm512_mulhrs_epi16(raw(a), raw(b))); }

WOQ_INLINE VU multiply_bytes(VU unsigned_bytes, VU signed_bytes) {
  return as<VU>(_mm512_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes)));
}

// For vpshufb: the index of each lane's first byte, within its 128 bits.
WOQ_INLINE VU first_bytes() { return VU{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12}; }

WOQ_INLINE VU byte_to_top(VU v, int i) {
  if (i == 0) return v << 24;
  if (i == 3) return v & 0xFF000000U;
  const VU control = ((first_bytes() + static_cast<uint32_t>(i)) << 24) | 0x808080U;
  return as<VU>(_mm512_shuffle_epi8(raw(v), raw(control)));
}

WOQ_INLINE VU look_up_bytes(const int8_t* table, VU index) {
  const auto low = load<int64_t>(table);
  const auto high = load<int64_t>(table + 8);
  return as<VU>(_mm512_shuffle_epi8(_mm512_set4_epi64(high, low, high, low), raw(index)));
}

WOQ_INLINE VF look_up_floats(const float* table, VU index) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, raw(index), load<VF>(table));
}

// Replaces each half lane by the entry that its low four or five bits name, in a table of 16 or 32.
template <int kEntries>
WOQ_INLINE VU look_up_halves(const uint16_t (&table)[kEntries], VU index) {
  const auto four = [&](int i) { return load<int64_t>(table + 4 * i % kEntries); };
  const __m512i entries =
      _mm512_setr_epi64(four(0), four(1), four(2), four(3), four(4), four(5), four(6), four(7));
  return as<VU>(_mm512_permutexvar_epi16(raw(index), entries));
}

WOQ_INLINE VU look_up_nibbles(const uint16_t (&table)[16], VU word, int i) {
  return look_up_halves(table, word >> (4 * i));
}

WOQ_INLINE VI permute_lanes(VI v, VI index) {
  return as<VI>(_mm512_maskz_permutexvar_epi32(kAllLanes, as<__m512i>(index), as<__m512i>(v)));
}

WOQ_INLINE VU bytes_to_halves(VU v, int pair) {
  const __m512i first = _mm512_set4_epi32(0x0D800980, 0x05800180, 0x0C800880, 0x04800080);
  const VU control = as<VU>(first) + 0x02000200U * static_cast<uint32_t>(pair);
  const VI order{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return as<VU>(permute_lanes(as<VI>(_mm512_shuffle_epi8(raw(v), raw(control))), order));
}

template <typename Narrow>
WOQ_INLINE VI load_widened(const std::byte* from) {
  if constexpr (sizeof(Narrow) == 2) {
    const auto v = load<__m256i>(from);
    return as<VI>(Narrow(-1) < 0 ? _mm512_maskz_cvtepi16_epi32(kAllLanes, v)
                                 : _mm512_maskz_cvtepu16_epi32(kAllLanes, v));
  } else {
    const auto v = load<__m128i>(from);
    return as<VI>(Narrow(-1) < 0 ? _mm512_maskz_cvtepi8_epi32(kAllLanes, v)
                                 : _mm512_maskz_cvtepu8_epi32(kAllLanes, v));
  }
}

WOQ_INLINE VF load_fp16(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
}

WOQ_INLINE void store_halves(std::byte* to, VU v) {
  store(to, _mm512_maskz_cvtepi32_epi16(kAllLanes, raw(v)));
}

WOQ_INLINE VF fp16_to_float(VU halves, int second) {
  return _mm512_maskz_cvtph_ps(kAllLanes,
                               second == 0 ? _mm512_maskz_extracti64x4_epi64(0xFF, raw(halves), 0)
                                           : _mm512_maskz_extracti64x4_epi64(0xFF, raw(halves), 1));
}

// Combines the lanes pairwise: 8 apart, then 4, 2 and 1.
template <typename V, typename Combine>
WOQ_INLINE auto combine_lanes(V v, Combine combine) {
  const VI lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  WOQ_UNROLL
  for (int step = 0; step < 4; ++step) {
    v = combine(v, as<V>(permute_lanes(as<VI>(v), lanes ^ (8 >> step))));
  }
  return v[0];
}

WOQ_INLINE float sum_lanes(VF v) {
  return combine_lanes(v, [](VF a, VF b) { return a + b; });
}

WOQ_INLINE int32_t sum_lanes(VI v) {
  return combine_lanes(v, [](VI a, VI b) { return a + b; });
}

WOQ_INLINE VF larger_magnitude(VF a, VF b) { return _mm512_range_ps(a, b, 0b1011); }
WOQ_INLINE VF smaller_magnitude(VF a, VF b) { return _mm512_range_ps(a, b, 0b1010); }

WOQ_INLINE uint32_t lanes_below(VF a, VF b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }

WOQ_INLINE int32_t largest_lane(VI v) {
  return combine_lanes(v, [](VI a, VI b) { return larger(a, b); });
}

template <typename Narrow>
WOQ_INLINE void store_narrowed(std::byte* to, VI v) {
  if constexpr (sizeof(Narrow) == 2) {
    store(to, _mm512_maskz_cvtepi32_epi16(kAllLanes, as<__m512i>(v)));
  } else {
    store(to, _mm512_maskz_cvtepi32_epi8(kAllLanes, as<__m512i>(v)));
  }
}
