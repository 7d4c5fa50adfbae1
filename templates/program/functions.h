// Functions of each lane. Unless one says otherwise, it is within 1e-6 of itself, and keeps a NaN.

constexpr float kRoundingShift =
    0x1.8p23F;  // a sum with it has the nearest integer in its low bits

// 2^x for |x| <= 1/2.
WOQ_INLINE VF small_power_of_two(VF x) {
  // ln(2)^i / i!, from i = 6 down
  constexpr float kSeries[] = {1.33335581e-3F, 9.61812911e-3F, 5.55041087e-2F,
                               2.40226507e-1F, 6.93147181e-1F, 1.0F};
  VF power = splat(1.54035304e-4F);
  WOQ_UNROLL
  for (const float term : kSeries) power = multiply_add(power, x, splat(term));
  return power;
}

// 2^x for x <= 0, to 2e-7 of itself. It is 0 where it would be subnormal.
WOQ_INLINE VF power_of_two(VF x) {
  const VF shifted = x + kRoundingShift;
  const VF power = small_power_of_two(x - (shifted - kRoundingShift));
  return x < -126.0F ? VF{} : power * as<VF>((as<VU>(shifted) + 127U) << 23);
}

WOQ_INLINE VF with_sign_of(VF sign, VF x) {
  return as<VF>(as<VU>(x) | (as<VU>(sign) & 0x80000000U));
}

WOQ_INLINE VF exponential(VF x) {
  // Beyond these the result is 0 or infinite. The comparisons let a NaN through.
  x = larger(splat(-105.0F), smaller(splat(89.0F), x));
  const VF shifted = multiply_add(x, splat(kLog2E), splat(kRoundingShift));
  const VF whole = shifted - kRoundingShift;
  // ln(2) in two parts, of which the first has so few bits that its product is exact.
  const VF rest = (x - whole * 0.693359375F) + whole * 2.12194440e-4F;
  // Two factors, since 2^whole itself may be out of range.
  const VI exponent = as<VI>(shifted) - as<int32_t>(kRoundingShift);
  const auto power = [](VI e) { return as<VF>((as<VU>(e) + 127U) << 23); };
  return small_power_of_two(rest * kLog2E) * power(exponent >> 1) *
         power(exponent - (exponent >> 1));
}

WOQ_INLINE VF sigmoid_times(VF x, VF factor) { return factor / (1.0F + exponential(-x)); }

WOQ_INLINE VF hyperbolic_tangent(VF x) {
  const VF size = magnitude_of(x);
  const VF large = 1.0F - 2.0F / (exponential(size + size) + 1.0F);
  // That difference cancels for a small x, where Taylor's series is short.
  constexpr float kSeries[] = {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F};
  VF small = splat(-1382.0F / 155925);
  WOQ_UNROLL
  for (const float term : kSeries) small = multiply_add(small, x * x, splat(term));
  return with_sign_of(x, size < 0.35F ? small * size : large);
}

// x * P(X < x) for a standard normal X. Its erfc is within 1.5e-7: Abramowitz and Stegun, 7.1.26.
WOQ_INLINE VF gelu(VF x) {
  const VF z = magnitude_of(x) * 0.707106781F;
  const VF t = 1.0F / multiply_add(z, splat(0.3275911F), splat(1.0F));
  constexpr float kSeries[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  VF series = splat(1.061405429F);
  WOQ_UNROLL
  for (const float term : kSeries) series = multiply_add(series, t, splat(term));
  const VF tail = 0.5F * series * t * exponential(-z * z);
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

WOQ_INLINE VF gelu_by_tanh(VF x) {
  return sigmoid_times(x * multiply_add(x * x, splat(kGeluCubic), splat(kGeluLinear)), x);
}

// For functions that models apply to a few values.
template <typename Fn>
WOQ_INLINE VF by_lane(VF x, const Fn& fn) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = fn(x[lane]);
  return x;
}

WOQ_INLINE VF square_root(VF x) {
#if WOQ_LANES == 16
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
#elif WOQ_LANES == 8
  return _mm256_sqrt_ps(x);
#else
  return by_lane(x, [](float value) { return __builtin_sqrtf(value); });
#endif
}

// Unlike `larger` and `smaller`, these give NaN if either is.
WOQ_INLINE VF maximum(VF a, VF b) { return b >= b ? larger(b, a) : b; }   // NOLINT(*-redundant-*)
WOQ_INLINE VF minimum(VF a, VF b) { return b >= b ? smaller(b, a) : b; }  // NOLINT(*-redundant-*)

// The scores of attention, in powers of two, from the products of queries and keys.
WOQ_INLINE VF score_of(const Head& head, VF products) {
  if (head.softcap == 0) return products * (head.scale * kLog2E);
  return hyperbolic_tangent(products * (head.scale / head.softcap)) * (head.softcap * kLog2E);
}

void gate(const Gate& how, const float* g, const float* u, int64_t size, std::byte* out,
          DType dtype) {
  const VF limit = splat(how.limit);
  with_type(dtype, [&](auto type) {
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t count = smaller<int64_t>(kLanes, size - i);
      const VF gates = smaller(limit, Fp32::read(g, i, count));
      const VF ups = larger(-limit, smaller(limit, Fp32::read(u, i, count))) + how.up_offset;
      const VF slope = how.cubic == 0 ? splat(how.alpha) : gates * gates * how.cubic + how.alpha;
      type.write(out, i, count, sigmoid_times(gates * slope, gates) * ups);
    }
  });
}
