// The vector operations that portable.h lacks, in plain C++ for any number of lanes.

// Element i of each lane, of those that are `bits` wide.
inline VI signed_element(VU v, int bits, int i) {
  return as<VI>(v << (32 - bits * (i + 1))) >> (32 - bits);
}

inline VI unsigned_byte(VU v, int i) { return as<VI>((v >> (8 * i)) & 0xFFU); }

inline VU accumulate_int32(VU sum, VU v) { return sum + v; }
inline VU accumulate_int16(VU sum, VU v) { return as<VU>(as<VU16>(sum) + as<VU16>(v)); }

inline VU multiply_int16(VU a, VU b) {
  return as<VU>(signed_element(a, 16, 0) * signed_element(b, 16, 0)) +
         as<VU>(signed_element(a, 16, 1) * signed_element(b, 16, 1));
}

inline VU multiply_fractions(VU a, VU b) {
  const auto half = [&](int i) {
    return as<VU>((signed_element(a, 16, i) * signed_element(b, 16, i) + 0x4000) >> 15) & 0xFFFFU;
  };
  return half(0) | half(1) << 16;
}

inline VI sum_of_byte_pair(VU unsigned_bytes, VU signed_bytes, int pair) {
  return unsigned_byte(unsigned_bytes, 2 * pair) * signed_element(signed_bytes, 8, 2 * pair) +
         unsigned_byte(unsigned_bytes, 2 * pair + 1) *
             signed_element(signed_bytes, 8, 2 * pair + 1);
}

inline VU multiply_bytes(VU unsigned_bytes, VU signed_bytes) {
  const auto saturated = [&](int pair) {
    const VI sum = sum_of_byte_pair(unsigned_bytes, signed_bytes, pair);
    return as<VU>(larger(smaller(sum, splat(32767)), splat(-32768))) & 0xFFFFU;
  };
  return saturated(0) | saturated(1) << 16;
}

inline VU dot_int16(VU sum, VU a, VU b) { return sum + multiply_int16(a, b); }

inline VU dot_bytes(VU sum, VU unsigned_bytes, VU signed_bytes) {
  return sum + as<VU>(sum_of_byte_pair(unsigned_bytes, signed_bytes, 0) +
                      sum_of_byte_pair(unsigned_bytes, signed_bytes, 1));
}

inline VI permute_lanes(VI v, VI index) {
  VI out{};
  for (int i = 0; i < kLanes; ++i) out[i] = v[index[i] & (kLanes - 1)];
  return out;
}

template <typename Narrow>
inline void store_narrowed(std::byte* to, VI v) {
  for (int i = 0; i < kLanes; ++i) store(to + i * sizeof(Narrow), static_cast<Narrow>(v[i]));
}

// A subnormal becomes a zero of its sign.
inline VF flushed(VU bits) { return as<VF>((bits & 0x7F800000U) != 0 ? bits : bits & 0x80000000U); }

inline VF dot_bf16(VF sum, VU a, VU b) {
  sum = multiply_add(flushed(a & 0xFFFF0000U), flushed(b & 0xFFFF0000U), flushed(as<VU>(sum)));
  return flushed(as<VU>(multiply_add(flushed(a << 16), flushed(b << 16), flushed(as<VU>(sum)))));
}

inline VU upper_halves(VU first, VU second) { return first >> 16 | (second & 0xFFFF0000U); }

template <int kEntries>
VU look_up_halves(const uint16_t (&table)[kEntries], VU index) {
  auto halves = as<VU16>(index);
  for (int i = 0; i < 2 * kLanes; ++i) halves[i] = table[halves[i] % kEntries];
  return as<VU>(halves);
}

inline VU look_up_nibbles(const uint16_t (&table)[16], VU word, int i) {
  return look_up_halves(table, word >> (4 * i));
}
