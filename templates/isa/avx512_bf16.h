// What AVX512-BF16 adds to AVX-512. A lane holds a pair of bf16, the first in its low half.

// sum + the second product of each lane + the first. Subnormals, in and out, count as zero.
WOQ_INLINE VF dot_bf16(VF sum, VU a, VU b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The upper halves of two lanes, as a pair: one masked shuffle.
WOQ_INLINE VU upper_halves(VU first, VU second) {
  const VU upper_half = first_bytes() * 0x0101U + 0x0302U;
  return as<VU>(
      _mm512_mask_shuffle_epi8(raw(second), 0x3333333333333333, raw(first), raw(upper_half)));
}

// Replaces each half lane by the entry that its low four or five bits name, in a table of 16 or 32.
template <int kEntries>
WOQ_INLINE VU look_up_halves(const uint16_t (&table)[kEntries], VU index) {
  const auto four = [&](int i) { return load<int64_t>(table + 4 * i % kEntries); };
  const __m512i entries =
      _mm512_setr_epi64(four(0), four(1), four(2), four(3), four(4), four(5), four(6), four(7));
  return as<VU>(_mm512_permutexvar_epi16(raw(index), entries));
}
