// The part of the vector vocabulary that the compiler's vector extensions give on every ISA.
// Lane-wise operators (+, *, &, >>, comparisons, ?:) belong to it too. kLanes comes before it.

using VF = float __attribute__((vector_size(4 * kLanes)));
using VI = int32_t __attribute__((vector_size(4 * kLanes)));
using VU = uint32_t __attribute__((vector_size(4 * kLanes)));
using VI16 = int16_t __attribute__((vector_size(4 * kLanes)));
using VU16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using VU8 = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kVectorBytes = 4 * kLanes;

template <typename To, typename From>
WOQ_INLINE To as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename T>
WOQ_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <typename T>
WOQ_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

// Subtracting zero, unlike adding it, keeps -0 and so compiles to a bare broadcast.
WOQ_INLINE VF splat(float value) { return value - VF{}; }
WOQ_INLINE VI splat(int32_t value) { return value - VI{}; }
WOQ_INLINE VU splat(uint32_t value) { return value - VU{}; }

WOQ_INLINE VF to_float(VI v) { return __builtin_convertvector(v, VF); }
WOQ_INLINE VI truncate_to_int(VF v) { return __builtin_convertvector(v, VI); }

WOQ_INLINE VF magnitude_of(VF v) { return as<VF>(as<VI>(v) & 0x7FFFFFFF); }

// Not std::min: the linker could hand this unit's copy, with wide instructions, to baseline code.
template <typename T>
WOQ_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
WOQ_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

// The bf16 nearest to each lane, ties to even, in the lane's low half. NaN stays NaN.
WOQ_INLINE VU round_to_bf16(VF v) {
  const VU bits = as<VU>(v);
  const VU rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return as<VI>(bits & 0x7FFFFFFFU) > 0x7F800000 ? splat(0x7FC0U) : rounded;
}

WOQ_INLINE void prefetch_to_l1(const std::byte* base, int64_t offset) {
  // A hint may point past the end of its array, which pointer arithmetic may not.
  __builtin_prefetch(as<const void*>(as<intptr_t>(base) + offset), 0, 3);
}

WOQ_INLINE void prefetch_to_l2(const std::byte* base, int64_t offset) {
  __builtin_prefetch(as<const void*>(as<intptr_t>(base) + offset), 0, 2);
}
