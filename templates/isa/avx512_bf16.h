// What AVX512-BF16 adds to AVX-512. A lane holds a pair of bf16, the first in its low half.

// sum + the second product of each lane + the first. Subnormals, in and out, count as zero.
WOQ_INLINE VF dot_bf16(VF sum, VU a, VU b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Pairs of values that bf16 holds exactly: one masked shuffle.
WOQ_INLINE VU exact_bf16_pairs(VF first, VF second) {
  const VU upper_half = first_bytes() * 0x0101U + 0x0302U;
  return as<VU>(_mm512_mask_shuffle_epi8(as<__m512i>(second), 0x3333333333333333,
                                         as<__m512i>(first), raw(upper_half)));
}

// Pairs of the nearest bf16, ties to even. Subnormals count as zero.
WOQ_INLINE VU rounded_bf16_pairs(VF first, VF second) {
  const VU lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const VU interleave = lanes | (lanes + 16U) << 16;
  const auto side_by_side = as<__m512i>(_mm512_cvtne2ps_pbh(second, first));
  return as<VU>(_mm512_permutexvar_epi16(raw(interleave), side_by_side));
}

// Replaces each half lane by the entry of a 16-entry table that its low four bits name. vpermw
// reads five bits, so the table is there twice.
WOQ_INLINE VU look_up_halves(const uint16_t* table, VU index) {
  const auto quarter = [table](int i) { return load<int64_t>(table + 4 * i); };
  const __m512i twice = _mm512_set4_epi64(quarter(3), quarter(2), quarter(1), quarter(0));
  return as<VU>(_mm512_permutexvar_epi16(raw(index), twice));
}
