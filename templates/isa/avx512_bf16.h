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
