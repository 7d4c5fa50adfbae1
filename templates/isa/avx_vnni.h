// What AVX-VNNI adds to AVX2. The dot products are assembly for the reason that accumulate_int32
// is.

// sum + the two int16 products of each lane.
WOQ_INLINE VU dot_int16(VU sum, VU a, VU b) {
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// sum + the four uint8 x int8 products of each lane. Nothing saturates.
WOQ_INLINE VU dot_bytes(VU sum, VU unsigned_bytes, VU signed_bytes) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
  return sum;
}
