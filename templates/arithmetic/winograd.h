// Winograd's inner product makes two products with one multiply and two additions:
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1.
// The last two terms depend on x alone and on W alone, so a strip's sums start from them. Sums may
// wrap on the way, and end with the bits of the plain multiply.
//
// A line has two values of k for each column. Of every four lines, the first two are partners in
// this way, and the others are multiplied plainly. That keeps both the adders and the multipliers
// busy.
struct Winograd {
  static constexpr int kLines = 4;

  // A value of x and a folded weight must add up to an int16, which leaves x three quarters of its
  // range. Few strips need more: only those whose largest value is a tenth of their sum.
  static WOQ_INLINE float leave_room(float scale, float largest) {
    return largest > 24576 * scale ? scale * (4.0F / 3) : scale;
  }

  static WOQ_INLINE VU dot(VU sum, VU x0, VU x1, VU w0, VU w1) {
    const auto add = [](VU a, VU b) { return as<VU>(as<VU16>(a) + as<VU16>(b)); };
    return dot_int16(sum, add(x0, w1), add(x1, w0));
  }

  // Adds the x0 x1 of a step of x, which has one value in each lane, in the order of the lines.
  static WOQ_INLINE VU add_products_of_x(VU sums, VI step) {
    static_assert(kLanes == kStep);
    constexpr VI kPartners = {2, 3, 0, 0, 0, 0, 0, 0, 10, 11, 0, 0, 0, 0, 0, 0};
    constexpr VI kFirst = {0xFFFF, 0xFFFF, 0, 0, 0, 0, 0, 0, 0xFFFF, 0xFFFF, 0, 0, 0, 0, 0, 0};
    return dot_int16(sums, as<VU>(step & kFirst), as<VU>(permute_lanes(step, kPartners)));
  }

  // XStrip::start.
  static WOQ_INLINE int32_t cancel(VU sums) {
    return as<int32_t>(0U - sums[0] - sums[1] - sums[8] - sums[9]);
  }
};
