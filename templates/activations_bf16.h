// Rounds a row of x to pairs of bf16.
//
// The bf16 instructions take subnormals for zero, and sums are made before they are scaled. So a
// value outside this range, or one that is not finite, becomes an outlier, which is multiplied in
// fp32 on its own. With operands from 2^-36 to 2^41, the last bit of a product is at least
// 2^-77 * 2^-43, which is normal, and the sum of a segment at most 2^64 * 2^41 * 2^20.
constexpr int32_t kSmallestValue = (127 - 70) << 23;
constexpr int32_t kLargestValue = (127 + 64) << 23;

// Of the bits of one value, or of a vector of them.
template <typename Bits>
WOQ_INLINE auto is_outlier(Bits bits) {
  const Bits magnitude = bits & 0x7FFFFFFF;
  return ((magnitude > 0) & (magnitude < kSmallestValue)) | (magnitude > kLargestValue);
}

// Moves the outliers of x to `outliers`. Returns their end.
inline Outlier* take_outliers(float* x, int depth, Outlier* outliers) {
  VI found{};
  for (int k = 0; k < depth; k += kLanes) found |= is_outlier(load<VI>(x + k));
  if (sum_lanes(found) == 0) return outliers;
  for (int k = 0; k < depth; ++k) {
    if (is_outlier(load<int32_t>(x + k)) == 0) continue;
    const Outlier outlier{k, x[k]};
    *outliers++ = outlier;
    x[k] = 0;
    if (__builtin_isnan(outlier.value)) {  // it decides the row: the other values need no work
      __builtin_memset(x + k, 0, sizeof(float) * (depth - k));
      break;
    }
  }
  return outliers;
}

Remainder convert_row(float* x, int32_t depth, const Conversion& how, std::byte* values,
                      XStrip* strips, Outlier* outliers) {
  const Outlier* const end = take_outliers(x, depth, outliers);
  const int32_t* eight =
      how.codes_per_word == 4 ? Arithmetic::kOrderOf8BitCodes : Arithmetic::kOrderOf4BitCodes;
  VI order{};
  WOQ_UNROLL
  for (int i = 0; i < kLanes; ++i) order[i] = i / 8 * 8 + eight[i % 8];

  for (int k = 0; k < depth;) {
    VF total{};
    for (const int strip_end = smaller(k + how.strip, depth); k < strip_end; k += kLanes) {
      const VI rounded = as<VI>(round_to_bf16(load<VF>(x + k)) << 16);
      total += as<VF>(rounded);
      store_narrowed<int16_t>(values + 2 * k, permute_lanes(rounded, order) >> 16);
    }
    *strips++ = {how.unit, 0, 0, sum_lanes(total)};
  }
  // A tile reads the whole of the last line, and zero in B would not cancel a NaN there.
  if (2 * depth % kLineBytes != 0) store_narrowed<int16_t>(values + 2 * depth, VI{});
  RowSurvey survey(depth);
  for (int k = 0; how.surveys && k < depth; k += kLanes) survey.add(load<VF>(x + k), k, 0);
  return {static_cast<int32_t>(end - outliers),
          how.surveys ? survey.finish(x, depth, how) : RowCheck{}};
}
