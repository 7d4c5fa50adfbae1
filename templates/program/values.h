// Loads and stores of each type, and the arithmetic that the stages share.

constexpr float kLog2E = 1.44269504F;
constexpr float kMinusInfinity = -__builtin_inff();

template <DType kType>
struct Type {
  static constexpr int64_t kBytes = kType == DType::kFloat32 ? 4 : 2;

  // kLanes values from element `i` on.
  static WOQ_INLINE VF read(const std::byte* data, int64_t i) {
    const std::byte* from = data + i * kBytes;
    if constexpr (kType == DType::kFloat32) {
      return load<VF>(from);
#if WOQ_LANES == 16
    } else if constexpr (kType == DType::kBFloat16) {
      return as<VF>(as<VU>(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from))) << 16);
    } else {
      return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
#else
    } else if constexpr (kType == DType::kBFloat16) {
      return as<VF>(as<VU>(load_widened<uint16_t>(from)) << 16);
    } else {
      return load_fp16(from);
#endif
    }
  }

  static WOQ_INLINE void write(std::byte* data, int64_t i, VF v) {
    std::byte* to = data + i * kBytes;
    if constexpr (kType == DType::kFloat32) {
      store(to, v);
#if WOQ_LANES == 16
    } else if constexpr (kType == DType::kBFloat16) {
#ifdef WOQ_BF16_DOT
      store(to, _mm512_cvtneps_pbh(v));  // which takes a subnormal for zero
#else
      store_narrowed<int16_t>(to, as<VI>(round_to_bf16(v)));
#endif
    } else {
      store(to, _mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT));
#else
    } else if constexpr (kType == DType::kBFloat16) {
      store_halves(to, round_to_bf16(v));
    } else {
      store_fp16(to, v);
#endif
    }
  }

  // The same for `count` values. Lanes beyond them read as zero.
  static WOQ_INLINE VF read(const void* data, int64_t i, int64_t count) {
    const auto* bytes = static_cast<const std::byte*>(data);
    if (count == kLanes) return read(bytes, i);
    std::byte whole[kVectorBytes] = {};
    __builtin_memcpy(whole, bytes + i * kBytes, count * kBytes);
    return read(whole, 0);
  }

  static WOQ_INLINE void write(std::byte* data, int64_t i, int64_t count, VF v) {
    if (count == kLanes) return write(data, i, v);
    std::byte whole[kVectorBytes];
    write(whole, 0, v);
    __builtin_memcpy(data + i * kBytes, whole, count * kBytes);
  }
};

using Fp32 = Type<DType::kFloat32>;
using Bf16 = Type<DType::kBFloat16>;

template <typename Fn>
WOQ_INLINE void with_type(DType dtype, const Fn& fn) {
  if (dtype == DType::kFloat32) return fn(Fp32{});
  if (dtype == DType::kBFloat16) return fn(Bf16{});
  fn(Type<DType::kFloat16>{});
}

// Calls fn with `count`, which is from 1 to kMost, as a compile-time constant.
template <int kMost, typename Fn>
WOQ_INLINE void with_count(int count, const Fn& fn) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, fn);
  }
  fn(std::integral_constant<int, kMost>{});
}

// How attention multiplies: a lane holds one value as a float.
template <typename T>
struct Floats {
  static constexpr int kValues = 1;
  static WOQ_INLINE VU read(const std::byte* row, int64_t lane) {
    return as<VU>(T::read(row, lane));
  }
  static WOQ_INLINE VF add_product(VF sum, VU a, VU b) {
    return multiply_add(as<VF>(a), as<VF>(b), sum);
  }
};

#ifdef WOQ_BF16_DOT
// Or two of bf16, at twice the rate.
struct Pairs {
  static constexpr int kValues = 2;
  static WOQ_INLINE VU read(const std::byte* row, int64_t lane) { return load<VU>(row + 4 * lane); }
  static WOQ_INLINE VF add_product(VF sum, VU a, VU b) { return dot_bf16(sum, a, b); }
};
#endif

// Calls fn(type, operands) with what suits the head.
template <typename Fn>
WOQ_INLINE void with_operands(const Head& head, const Fn& fn) {
#ifdef WOQ_BF16_DOT
  if (head.dtype == DType::kBFloat16 && head.key_size % (2 * kLanes) == 0) {
    return fn(Bf16{}, Pairs{});
  }
#endif
  with_type(head.dtype, [&](auto type) { fn(type, Floats<decltype(type)>{}); });
}

WOQ_INLINE const std::byte* row_at(const HeadRows& rows, int64_t position) {
  return rows.data + position * rows.stride;
}

// One element of any type but float64.
WOQ_INLINE float read_element(const std::byte* at, DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return load<float>(at);
    case DType::kBFloat16:
      return as<float>(uint32_t{load<uint16_t>(at)} << 16);
    case DType::kFloat16:
      return Type<DType::kFloat16>::read(at, 0, 1)[0];
    case DType::kInt64:
      return static_cast<float>(load<int64_t>(at));
    case DType::kInt32:
      return static_cast<float>(load<int32_t>(at));
    default:
      return load<uint8_t>(at);
  }
}

// A score, in powers of two, under the mask's element for `key`. The least float stays finite, so
// that a row of nothing else weighs its keys alike, as it does in torch.
WOQ_INLINE float masked(float score, const std::byte* mask, int64_t key, DType dtype) {
  if (dtype == DType::kUInt8) return mask[key] == std::byte{0} ? kMinusInfinity : score;
  const float bias = read_element(mask + key * (dtype == DType::kFloat32 ? 4 : 2), dtype);
  return score + (bias > kMinusInfinity ? larger(bias * kLog2E, -__FLT_MAX__) : bias);
}

template <int kFirst, int... kLane>
WOQ_INLINE VF alternate_lanes(VF a, VF b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, VI{(2 * kLane + kFirst)...});
#endif
}

// Every other lane of a and then of b, from lane kFirst.
template <int kFirst>
WOQ_INLINE VF alternate_lanes(VF a, VF b) {
  return alternate_lanes<kFirst>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Lane i merges the lanes of v[i].
template <int kCount = kLanes, typename Merge>
WOQ_INLINE VF merge_lanes(const VF* v, const Merge& merge) {
  if constexpr (kCount == 1) {
    return v[0];
  } else {
    const VF first = merge_lanes<kCount / 2>(v, merge);
    const VF second = merge_lanes<kCount / 2>(v + kCount / 2, merge);
    return merge(alternate_lanes<0>(first, second), alternate_lanes<1>(first, second));
  }
}

WOQ_INLINE VF sums_of_lanes(const VF* v) {
  return merge_lanes(v, [](VF a, VF b) { return a + b; });
}

// Each round turns the bits of an element's number by one place, so log2(kLanes) of them swap its
// vector's number with its lane's.
WOQ_INLINE void transpose_lanes(VF (&v)[kLanes]) {
  WOQ_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    VF next[kLanes];
    WOQ_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = alternate_lanes<0>(v[2 * i], v[2 * i + 1]);
      next[i + kLanes / 2] = alternate_lanes<1>(v[2 * i], v[2 * i + 1]);
    }
    WOQ_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}
