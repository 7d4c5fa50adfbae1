// Shuffles of and within 128-bit halves, for AVX2 alone.

WOQ_INLINE VU load_halves(const std::byte* low, const std::byte* high) {
  return as<VU>(_mm256_setr_m128i(load<__m128i>(low), load<__m128i>(high)));
}

WOQ_INLINE VU low_halves(VU a, VU b) {
  return as<VU>(_mm256_permute2x128_si256(raw(a), raw(b), 0x20));
}
WOQ_INLINE VU high_halves(VU a, VU b) {
  return as<VU>(_mm256_permute2x128_si256(raw(a), raw(b), 0x31));
}

// Within each half, elements of kBytes bytes alternate between a and b: the first ones go to
// `low` and the rest to `high`.
struct Zipped {
  VU low;
  VU high;
};

template <int kBytes>
WOQ_INLINE Zipped zip(VU a, VU b) {
  const __m256i x = raw(a);
  const __m256i y = raw(b);
  if constexpr (kBytes == 1)
    return {as<VU>(_mm256_unpacklo_epi8(x, y)), as<VU>(_mm256_unpackhi_epi8(x, y))};
  if constexpr (kBytes == 2)
    return {as<VU>(_mm256_unpacklo_epi16(x, y)), as<VU>(_mm256_unpackhi_epi16(x, y))};
  if constexpr (kBytes == 4)
    return {as<VU>(_mm256_unpacklo_epi32(x, y)), as<VU>(_mm256_unpackhi_epi32(x, y))};
  return {as<VU>(_mm256_unpacklo_epi64(x, y)), as<VU>(_mm256_unpackhi_epi64(x, y))};
}

// Two rounds of this, with 4 and then 8 bytes, sum each half of four vectors into one lane each.
template <int kBytes>
WOQ_INLINE VU zip_and_add(VU a, VU b) {
  const Zipped zipped = zip<kBytes>(a, b);
  return zipped.low + zipped.high;
}

// Within each half, byte j of lane i becomes byte i of lane j.
WOQ_INLINE VU transpose_bytes(VU v) {
  constexpr int8_t kOrder[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m256i order = _mm256_broadcastsi128_si256(load<__m128i>(kOrder));
  return as<VU>(_mm256_shuffle_epi8(raw(v), order));
}
