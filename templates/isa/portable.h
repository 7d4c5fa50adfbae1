// The vocabulary in plain C++, for any little-endian CPU. It says what each operation means.

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// a * b + c, fused where the CPU can.
WOQ_INLINE VF multiply_add(VF a, VF b, VF c) {
#ifdef __FP_FAST_FMAF
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// To the nearest integer, ties to even, for magnitudes below 2^22.
WOQ_INLINE VI round_to_int(VF v) {
  constexpr float kShift = 0x1.8p23F;
  return as<VI>(v + kShift) - as<int32_t>(kShift);
}

// Byte i of each lane becomes its top byte; the rest is cleared.
WOQ_INLINE VU byte_to_top(VU v, int i) { return (v << (24 - 8 * i)) & 0xFF000000U; }

// Replaces each byte, which is below 16, by that entry of the table.
WOQ_INLINE VU look_up_bytes(const int8_t* table, VU index) {
  uint8_t bytes[kVectorBytes];
  store(bytes, index);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(table[byte]);
  return load<VU>(bytes);
}

// The entry of a 16-entry table that the low four bits of each lane name.
WOQ_INLINE VF look_up_floats(const float* table, VU index) {
  VF out{};
  for (int i = 0; i < kLanes; ++i) out[i] = table[index[i] & 15U];
  return out;
}

WOQ_INLINE float sum_lanes(VF v) {
  float sum = v[0];
  for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
}

WOQ_INLINE int32_t sum_lanes(VI v) {
  int32_t sum = v[0];
  for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
}

WOQ_INLINE int32_t largest_lane(VI v) {
  int32_t largest = v[0];
  for (int i = 1; i < kLanes; ++i) largest = larger<int32_t>(largest, v[i]);
  return largest;
}

// Of magnitudes. Where one is NaN, the result is either.
WOQ_INLINE VF larger_magnitude(VF a, VF b) { return larger(magnitude_of(a), magnitude_of(b)); }
WOQ_INLINE VF smaller_magnitude(VF a, VF b) { return smaller(magnitude_of(a), magnitude_of(b)); }

// A bit for each lane in which a < b.
WOQ_INLINE uint32_t lanes_below(VF a, VF b) {
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= uint32_t{a[i] < b[i]} << i;
  return bits;
}

// Loads kLanes narrow integers, one to a lane.
template <typename Narrow>
WOQ_INLINE VI load_widened(const std::byte* from) {
  VI out{};
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): the sign is meant to be extended
  for (int i = 0; i < kLanes; ++i) out[i] = load<Narrow>(from + i * sizeof(Narrow));
  return out;
}

// Stores the low half of each lane, which is in the range of a uint16_t.
WOQ_INLINE void store_halves(std::byte* to, VU v) {
  for (int i = 0; i < kLanes; ++i) store(to + 2 * i, static_cast<uint16_t>(v[i]));
}

WOQ_INLINE VF load_fp16(const std::byte* from) {
  const VU half = as<VU>(load_widened<uint16_t>(from));
  const VU magnitude = (half & 0x7FFFU) << 13;
  const VU normal = magnitude + (112U << 23);
  const VU subnormal = as<VU>(to_float(as<VI>(half & 0x3FFU)) * 0x1p-24F);
  const VU finite = magnitude < (1U << 23) ? subnormal : normal;
  return as<VF>((magnitude >= (31U << 23) ? magnitude | 0x7F800000U : finite) |
                ((half & 0x8000U) << 16));
}

// Byte 2 * pair of every lane, and then byte 2 * pair + 1 of every lane, each as the upper byte of
// a half lane.
WOQ_INLINE VU bytes_to_halves(VU v, int pair) {
  VU16 halves{};
  for (int i = 0; i < 2 * kLanes; ++i) {
    halves[i] = static_cast<uint16_t>(v[i % kLanes] >> (16 * pair + i / kLanes * 8) << 8);
  }
  return as<VU>(halves);
}

// The first or the second kLanes half lanes.
WOQ_INLINE VF fp16_to_float(VU halves, int second) {
  std::byte bytes[kVectorBytes];
  store(bytes, halves);
  return load_fp16(bytes + second * kVectorBytes / 2);
}

WOQ_INLINE void store_fp16(std::byte* to, VF v) {
  const VU magnitude = as<VU>(v) & 0x7FFFFFFFU;
  const VU normal = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  // The unit in the last place of 0.5 is the step between fp16 subnormals.
  const VU subnormal = as<VU>(as<VF>(magnitude) + 0.5F) - as<uint32_t>(0.5F);
  const VU finite = magnitude < (113U << 23) ? subnormal : smaller(normal, splat(0x7C00U));
  const VU half = magnitude > 0x7F800000U ? splat(0x7E00U) : finite;
  store_halves(to, half | ((as<VU>(v) >> 16) & 0x8000U));
}

// out[w] gets word w of each of kLanes rows.
WOQ_INLINE void load_transposed(const std::byte* from, int64_t stride, VU (&out)[kLanes]) {
  for (int row = 0; row < kLanes; ++row) {
    for (int w = 0; w < kLanes; ++w) out[w][row] = load<uint32_t>(from + row * stride + 4 * w);
  }
}

// The words of one panel, from four rows with a byte a column.
WOQ_INLINE void load_interleaved(const std::byte* from, int64_t stride, VU (&out)[kPanelVectors]) {
  std::byte line[kLineBytes];
  for (int row = 0; row < 4; ++row) {
    for (int column = 0; column < kPanel; ++column) {
      line[4 * column + row] = from[row * stride + column];
    }
  }
  __builtin_memcpy(out, line, sizeof(line));
}
