// What AVX512-VNNI adds to AVX-512. avx_vnni.h says what the operations mean.

WOQ_INLINE VU dot_int16(VU sum, VU a, VU b) {
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

WOQ_INLINE VU dot_bytes(VU sum, VU unsigned_bytes, VU signed_bytes) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}
