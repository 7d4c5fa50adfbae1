#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <sstream>

namespace woq::test {
namespace {

double parameter(const Tensor& tensor, int64_t n, int64_t group, double otherwise) {
  if (!tensor.present()) return otherwise;
  return tensor.get(tensor.rows() == 1 ? 0 : n, tensor.cols() == 1 ? 0 : group);
}

struct Group {
  Group(const Weight& weight, int64_t n, int64_t group)
      : scale(parameter(weight.scales, n, group, 1)),
        zero(parameter(weight.zeros, n, group, facts_of(weight.format).zero)),
        offset(parameter(weight.offsets, n, group, 0)) {
    const FormatFacts& facts = facts_of(weight.format);
    if (weight.format == Format::kMxfp4) {
      scale = scale == 255 ? kNan : power_of_two(static_cast<int>(scale) - 127);
    }
    if (facts.block_size != 0) {
      const BlockGroup held = block_group(weight.format, weight.codes, n, group * facts.group_size);
      scale *= held.scale;
      offset = held.offset;
    }
    if (facts.offset_at >= 0) middle = 1 << (facts.bits - 1);
    whole = zero == std::floor(zero);
    plain = whole && offset == 0 && middle == 0 && weight.format != Format::kNf4 &&
            scale == round_to_digits(scale, 1, 127);
  }

  // What rounding errors are relative to.
  double size(double centred) const {
    const auto from = [&](double origin) {
      return (std::fabs(centred - origin) + (whole ? 0 : 1)) * std::fabs(scale) +
             std::fabs(offset + origin * scale);
    };
    return middle == 0 ? from(0) : std::max(from(0), from(middle));
  }

  // The largest magnitude of the values from `lowest` to `highest`.
  double top(double lowest, double highest) const {
    return std::max(std::fabs((lowest - zero) * scale + offset),
                    std::fabs((highest - zero) * scale + offset));
  }

  double scale;
  double zero;
  double offset;
  double middle = 0;  // blocks with offsets may count their codes from here
  bool whole;         // the zero point is
  bool plain;         // a short integer times a power of two
};

// What a precision may do, from docs/numerics.md. u is half a unit in the last place.
struct Permissions {
  Permissions(const Spec& spec, Folds folds) {
    const bool may_fold = folds != Folds::kNever;
    const auto has = [&](DType dtype) {
      return spec.y_dtype == dtype || (!spec.mxfp4_x && spec.x_dtype == dtype);
    };
    if (spec.precision == Precision::kAuto && !has(DType::kFloat32)) {
      weight_u = has(DType::kFloat16) ? 0x1p-11 : 0x1p-8;
      integer_u = 0x1p-15;
      guard = has(DType::kFloat16) ? 16 : 128;
    } else if (spec.precision == Precision::kBf16) {
      weight_u = 0x1p-8;
      x_u = spec.mxfp4_x || spec.x_dtype == DType::kBFloat16 ? 0 : 0x1p-8;
      integer_u = 0x1p-15;
      guard = 128;
    } else if (spec.precision == Precision::kInt16) {
      integer_u = 0x1p-15;
      guard = 128;
    } else if (spec.precision == Precision::kInt8) {
      integer_u = 1.0 / 253;  // half a step of largest / 127, itself rounded
      if (folds == Folds::kInTiles && !spec.mxfp4_x) strip = 512;
      weight_u = 0x1p-8;  // bf16 arithmetic is more exact, so it may serve
    }
    if (spec.mxfp4_x) integer_u = 0;
    checked = spec.precision != Precision::kInt8;
    if (weight_u != 0x1p-8 || spec.mxfp4_x) return;
    if (may_fold) fold_u = spec.precision == Precision::kInt8 ? 1.0 / 235 : 1.0 / 2000;
    if (may_fold || spec.weight.format == Format::kNf4) sum_u = 0x1.01p-18;
  }

  int64_t strip = 128;   // the longest
  double weight_u = 0;   // relative to a weight's size
  double x_u = 0;        // relative to a value of x
  double integer_u = 0;  // relative to the largest value in a strip of x
  double sum_u = 0;      // relative to the sum of the magnitudes in a strip of x
  double fold_u = 0;     // relative to a weight's top
  bool checked = false;  // the sums are
  double guard = kInf;   // that value is at most this many times the third largest non-zero one
};

// The largest value that a rounded strip made from these values can have.
double largest_in_strip(const double* begin, const double* end, double guard) {
  double magnitudes[512];
  double* last = magnitudes;
  for (const double* x = begin; x != end; ++x) {
    if (*x != 0 && std::isfinite(*x)) *last++ = std::fabs(*x);
  }
  if (last == magnitudes) return 0;
  double* third = std::min(magnitudes + 3, last);
  std::partial_sort(magnitudes, third, last, std::greater());
  return std::min(magnitudes[0], third[-1] * guard);
}

// How far each value of a row may move when it is rounded to an integer. A strip is an aligned run
// of 16 values or more; under g_idx it may be any of the row's.
std::vector<double> rounding_errors(const double* x, int64_t k, const Permissions& may,
                                    bool permuted) {
  std::vector<double> largest(k);
  if (may.integer_u == 0) return largest;
  for (int64_t strip = 16; strip <= may.strip; strip *= 2) {
    for (int64_t start = 0; start < k; start += strip) {
      const int64_t end = std::min(start + strip, k);
      const double top = largest_in_strip(x + start, x + end, permuted ? kInf : may.guard);
      double sum = 0;
      for (int64_t i = start; i < end; ++i) sum += std::fmin(std::fabs(x[i]), top);
      const double move = std::max(top * may.integer_u, (permuted ? 128 * top : sum) * may.sum_u);
      for (int64_t i = start; i < end; ++i) largest[i] = std::max(largest[i], move);
    }
  }
  if (permuted && k > 0)
    largest.assign(k, double{*std::max_element(largest.begin(), largest.end())});
  for (int64_t i = 0; i < k; ++i) {
    largest[i] = std::min(std::fabs(x[i]), largest[i]);
  }
  return largest;
}

// What is left of an `error` that the check of the sums holds to `share` of the terms' `size`. A
// sum stands in for that size, so the error itself may have added to it.
double after_check(double error, double share, double size) {
  return share < 1 ? std::fmin(error, share / (1 - share) * size) : error;
}

// Takes the top of each weight's group to that of its strip, but to no more than 8 times it.
void spread_tops(double* tops, int64_t k, int64_t strip) {
  for (int64_t start = 0; start < k; start += strip) {
    double* const end = tops + std::min(start + strip, k);
    double most = 0;
    for (const double* top = tops + start; top != end; ++top) most = std::fmax(most, *top);
    for (double* top = tops + start; top != end; ++top) *top = std::fmin(most, 8 * *top);
  }
}

// The least and the greatest value(code).
std::pair<double, double> range_of(Format format) {
  const FormatFacts& facts = facts_of(format);
  if (format == Format::kNf4) return {-1, 1};
  if (format == Format::kMxfp4 || format == Format::kNvfp4) return {-6, 6};
  if (format == Format::kIq4_Nl || format == Format::kIq4_Xs) return {-127, 113};
  if (facts.bits == 8) return {-128, 127};
  return {0, (1 << facts.bits) - 1};
}

std::vector<double> activations(const Call& call) {
  if (call.spec.mxfp4_x) return ReferenceWeight(call.mxfp4_x).values;
  std::vector<double> x;
  x.reserve(call.x.rows() * call.x.cols());
  for (int64_t m = 0; m < call.x.rows(); ++m) {
    for (int64_t k = 0; k < call.x.cols(); ++k) x.push_back(call.x.get(m, k));
  }
  return x;
}

}  // namespace

ReferenceWeight::ReferenceWeight(const Weight& weight, int64_t strip)
    : values(weight.codes.rows() * weight.in_features),
      sizes(values.size()),
      inexact_sizes(values.size()),
      tops(values.size()) {
  const int64_t depth = weight.in_features;
  int64_t members = std::max<int64_t>(facts_of(weight.format).group_size, weight.group_size);
  if (members == 0) members = depth;
  std::vector<int64_t> group_of(depth);
  for (int64_t k = 0; k < depth; ++k) {
    group_of[k] =
        weight.g_idx.present() ? static_cast<int64_t>(weight.g_idx.get(0, k)) : k / members;
  }
  const auto [lowest, highest] = range_of(weight.format);
  std::vector<Group> groups;
  std::vector<double> largest;
  for (int64_t n = 0; n < weight.codes.rows(); ++n) {
    groups.clear();
    for (int64_t g = 0; g * members < depth; ++g) groups.emplace_back(weight, n, g);
    largest.assign(groups.size(), 0);
    for (int64_t k = 0; k < depth; ++k) {
      const Group& group = groups[group_of[k]];
      const double centred = code_value(weight.format, weight.codes, n, k) - group.zero;
      const int64_t i = n * depth + k;
      values[i] = centred * group.scale + group.offset;
      sizes[i] = group.size(centred);
      inexact_sizes[i] = group.plain && std::fabs(centred) <= 256 ? 0 : sizes[i];
      largest[group_of[k]] = std::fmax(largest[group_of[k]], sizes[i]);
    }
    double* const row = tops.data() + n * depth;
    for (int64_t k = 0; k < depth; ++k) {
      row[k] = weight.format == Format::kFp8 ? largest[group_of[k]]
                                             : groups[group_of[k]].top(lowest, highest);
    }
    spread_tops(row, depth, weight.g_idx.present() ? depth : strip);
    for (int64_t k = 0; k < depth; ++k) row[k] = sizes[n * depth + k] == 0 ? 0 : row[k];
  }
}

Reference::Reference(const Call& call, Folds folds) {
  const Spec& spec = call.spec;
  const std::vector<double> all_x = activations(call);
  const Permissions may(spec, folds);
  const ReferenceWeight w(call.weight, may.strip);
  // Each fp32 operation on the way from a product to y may add 2^-24 of the sum of sizes. No chain
  // of them is longer than one run of products, the sums of such runs, and the scales and bias.
  const int64_t chain = std::min<int64_t>(spec.k, 512) + spec.k / 16 + 16;
  const double fp32_u = static_cast<double>(chain) * 0x1p-24;
  // Below fp32's normal range, x and products may lose everything.
  constexpr double kUnderflow = 0x1p-126;

  for (int64_t m = 0; m < spec.m; ++m) {
    const double* x = all_x.data() + m * spec.k;
    const std::vector<double> moves = rounding_errors(x, spec.k, may, call.weight.g_idx.present());
    const auto non_zero = static_cast<double>(spec.k - std::count(x, x + spec.k, 0.0));
    const double x_share = 0x1p-7 + std::sqrt(non_zero) / 768;
    for (int64_t n = 0; n < spec.n; ++n) {
      double sum = call.bias.present() ? call.bias.get(0, n) : 0;
      double bound = std::fabs(sum) * fp32_u + static_cast<double>(chain) * kUnderflow;
      double terms = 0;
      double moved = 0;
      double folded = 0;
      for (int64_t k = 0, i = n * spec.k; k < spec.k; ++k, ++i) {
        const double size = std::fabs(x[k]);
        sum += x[k] * w.values[i];
        terms += size * std::fabs(w.values[i]);
        bound += (size * (fp32_u + may.x_u) + kUnderflow) * w.sizes[i] +
                 size * w.inexact_sizes[i] * may.weight_u;
        moved += moves[k] * w.sizes[i];
        folded += (size + moves[k]) * w.tops[i] * may.fold_u;
      }
      if (may.checked) {
        moved = after_check(moved, x_share, terms + bound + folded);
        folded = after_check(folded, non_zero / 120, terms + bound + moved);
      }
      values.push_back(sum);
      bounds.push_back(bound + moved + folded);
    }
  }
}

std::string find_error(const Tensor& got, const std::vector<double>& values,
                       const std::vector<double>& bounds) {
  for (int64_t row = 0, i = 0; row < got.rows(); ++row) {
    for (int64_t col = 0; col < got.cols(); ++col, ++i) {
      const double value = got.get(row, col);
      // Rounding is monotonic, so rounding the ends of the interval allows for one rounding
      // exactly.
      if (std::isfinite(values[i])
              ? round_to(got.dtype(), values[i] - bounds[i]) <= value &&
                    value <= round_to(got.dtype(), values[i] + bounds[i])
              : value == values[i] || (std::isnan(value) && std::isnan(values[i]))) {
        continue;
      }
      std::ostringstream out;
      out.precision(9);
      out << "element [" << row << ", " << col << "] is " << value << "; it should be " << values[i]
          << " within " << bounds[i];
      return out.str();
    }
  }
  return got.gaps_are_untouched() ? "" : "a byte outside the elements was written";
}

}  // namespace woq::test
