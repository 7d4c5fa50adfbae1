#include "support/call.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <utility>
#include <vector>

namespace woq::test {
namespace {

Tensor make_parameter(const ParameterSpec& spec, int64_t n, int64_t groups) {
  if (spec.extent == Extent::kAbsent) return {};
  return {spec.dtype, spec.extent == Extent::kScalar ? 1 : n,
          spec.extent == Extent::kGroup ? groups : 1, spec.placement};
}

// An fp64 parameter is used as fp32, so it is given a value that both hold.
double single(double value) { return round_to(DType::kFloat32, value); }

void draw_scales(Tensor& scales, Scales kind, Random& random) {
  const bool e8m0 = scales.dtype() == DType::kUInt8;
  scales.generate([&](int64_t, int64_t) -> double {
    const auto exponent =
        static_cast<int>(random.between(kind == Scales::kWideRange ? -18 : -8, -5));
    if (e8m0) return 127 + 4 + exponent;
    if (random.one_in(64)) return 0;
    const double sign = random.one_in(8) ? -1 : 1;
    const double significand = kind == Scales::kPowersOfTwo ? 1 : random.uniform(1, 2);
    return single(sign * significand * power_of_two(exponent));
  });
  if (kind == Scales::kOneNan && scales.rows() > 0 && scales.cols() > 0) {
    const int64_t row = random.between(0, scales.rows() - 1);
    scales.set(row, random.between(0, scales.cols() - 1), e8m0 ? 255 : kNan);
  }
}

// Random bytes, but for halves and E4M3s that are finite, and that give scales as draw_scales does.
void draw_blocks(Tensor& codes, const FormatFacts& facts, Scales kind, Random& random) {
  const int64_t blocks = codes.cols() / facts.block_bytes;
  if (codes.rows() == 0 || blocks == 0) return;
  const auto set_half = [&](int64_t n, int64_t at, double value) {
    const int bits = encode_fp16(round_to(DType::kFloat16, value));
    codes.set(n, at, bits & 255);
    codes.set(n, at + 1, bits >> 8);
  };
  Tensor scales(DType::kFloat32, codes.rows(), blocks);
  draw_scales(scales, kind, random);
  const double unit = power_of_two(-facts.sub_scale_bits);
  for (int64_t n = 0; n < codes.rows(); ++n) {
    for (int64_t block = 0, at = 0; block < blocks; ++block, at += facts.block_bytes) {
      if (facts.offset_at >= 0) set_half(n, at + facts.offset_at, 0.1 * unit * random.bell());
      if (facts.scale_at >= 0) set_half(n, at + facts.scale_at, unit * scales.get(n, block));
      for (int g = 0; facts.scale_at < 0 && g < facts.block_size / facts.group_size; ++g) {
        codes.set(n, at + g, static_cast<double>(random.between(0, 126)));
      }
    }
  }
}

void draw_zeros(Tensor& zeros, Zeros kind, Format format, Random& random) {
  const double low = format == Format::kInt8 ? -128 : 0;
  const double high =
      format == Format::kInt8 ? 128 : (1 << facts_of(format).bits) + 1;  // as GPTQ's
  zeros.generate([&](int64_t, int64_t) {
    if (kind == Zeros::kFarOut) return std::floor(random.uniform(-1000, 1000));
    const double zero = random.uniform(low, high);
    return kind == Zeros::kFractional ? single(zero) : std::floor(zero);
  });
}

void draw_groups(Tensor& g_idx, GroupIndex kind, int64_t group_size, Random& random) {
  const int64_t k = g_idx.cols();
  const int64_t padded = (k + group_size - 1) / group_size * group_size;
  std::vector<int64_t> places(kind == GroupIndex::kUneven ? padded : k);
  for (size_t i = 0; i < places.size(); ++i) {
    places[i] = static_cast<int64_t>(i) / group_size;
    if (kind == GroupIndex::kInOrder) continue;
    std::swap(places[i], places[random.between(0, static_cast<int64_t>(i))]);
  }
  g_idx.generate([&](int64_t, int64_t col) { return static_cast<double>(places[col]); });
}

bool may_be_small(int64_t k) { return k % 13 == 5; }

double draw_x(Values kind, const Tensor& x, int64_t k, double row_size, Random& random) {
  const double value = random.bell() * row_size;
  if (kind == Values::kFewSmall && may_be_small(k))
    return value * power_of_two(-static_cast<int>(random.between(6, 18)));
  if (kind == Values::kFewHot) return random.between(1, x.cols()) <= 2 ? value : 0;
  if (kind == Values::kPositive) return std::fabs(value);
  if (kind == Values::kSparse) return random.one_in(8) ? value : 0;
  if (kind == Values::kWideRange) {
    return value * power_of_two(static_cast<int>(random.between(-20, 8)));
  }
  if (kind == Values::kOutliers && random.one_in(50)) {
    const double outlier = value * random.pick({10, 100, 1000, 100000});
    return x.dtype() == DType::kFloat16 ? std::clamp(outlier, -65504.0, 65504.0) : outlier;
  }
  return value;
}

void draw_rows(Tensor& x, Values kind, Random& random) {
  const bool half = x.dtype() == DType::kFloat16;
  for (int64_t row = 0; row < x.rows(); ++row) {
    auto exponent = static_cast<int>(random.between(-3, 3));
    if (kind == Values::kExtreme) {
      exponent = half ? random.pick({-22, -14, 13}) : random.pick({-130, -110, -100, -60, 79, 95});
    }
    for (int64_t col = 0; col < x.cols(); ++col) {
      x.set(row, col, draw_x(kind, x, col, power_of_two(exponent), random));
    }
    while (kind == Values::kNonFinite && x.cols() > 0 && random.one_in(2)) {
      const int64_t col = random.between(0, x.cols() - 1);
      x.set(row, col, random.pick({kNan, kInf, -kInf}));
    }
  }
}

std::ostream& operator<<(std::ostream& out, const Placement& placement) {
  return out << (placement.transposed ? "transposed" : "row-major") << " step=" << placement.step
             << " padding=" << placement.padding << " senses=" << placement.row_sense << ","
             << placement.col_sense << " gap=" << placement.gap
             << (placement.at_start ? " from the start" : " from the end");
}

template <typename Enum>
const char* name_in(std::initializer_list<const char*> names, Enum value) {
  return names.begin()[static_cast<int>(value)];
}

std::ostream& operator<<(std::ostream& out, const ParameterSpec& spec) {
  out << name_in({"absent", "scalar", "by row", "by group"}, spec.extent);
  if (spec.extent != Extent::kAbsent) out << ", " << label(spec.dtype) << ", " << spec.placement;
  return out;
}

}  // namespace

std::string to_string(const Spec& spec) {
  const WeightSpec& weight = spec.weight;
  std::ostringstream out;
  out << "M=" << spec.m << " N=" << spec.n << " K=" << spec.k << " " << label(weight.format)
      << " group_size=" << weight.group_size << (spec.packed ? " packed" : " in place")
      << " precision=" << label(spec.precision) << " threads=" << spec.threads
      << (spec.batch_invariant ? " batch_invariant" : "") << " seed=" << spec.seed;
  out << "\n  x: " << (spec.mxfp4_x ? "mxfp4" : label(spec.x_dtype)) << ", "
      << name_in({"normal", "positive", "sparse", "outliers", "few small", "few hot", "wide range",
                  "extreme", "non-finite"},
                 spec.x_values)
      << ", " << spec.x_placement;
  out << "\n  y: " << label(spec.y_dtype) << ", " << spec.y_placement;
  out << "\n  codes: " << (weight.pruned ? "pruned, " : "") << (weight.few_hot ? "few hot, " : "")
      << weight.codes;
  out << "\n  scales ("
      << name_in({"any", "powers of two", "one NaN", "wide range"}, weight.scale_values)
      << "): " << weight.scales;
  out << "\n  zeros (" << name_in({"like codes", "fractional", "far out"}, weight.zero_values)
      << "): " << weight.zeros;
  out << "\n  offsets: " << weight.offsets << "\n  bias: " << spec.bias;
  out << "\n  g_idx: " << name_in({"absent", "in order", "shuffled", "uneven"}, weight.g_idx);
  if (weight.g_idx != GroupIndex::kAbsent) {
    out << ", " << label(weight.g_idx_dtype) << ", " << weight.g_idx_placement;
  }
  return out.str();
}

Weight::Weight(const WeightSpec& spec, int64_t n, int64_t k, Random& random)
    : format(spec.format), group_size(spec.group_size), in_features(k) {
  const FormatFacts& facts = facts_of(format);
  const bool mxfp4 = format == Format::kMxfp4;
  const int64_t members = facts.group_size != 0 ? facts.group_size : group_size;
  const int64_t groups = members == 0 ? 1 : (k + members - 1) / members;

  // The spare bits past K are random too: nothing may depend on them.
  codes = Tensor(format == Format::kInt8 ? DType::kInt8 : DType::kUInt8, n, facts.code_bytes(k),
                 spec.codes);
  codes.generate([&](int64_t, int64_t) {
    const int64_t byte = random.between(0, 255);
    return static_cast<double>(format == Format::kFp8 && byte % 128 == 127 ? 0 : byte);  // no NaN
  });
  if (facts.block_size != 0) {
    draw_blocks(codes, facts, spec.scale_values, random);
    if (facts.scale_at < 0) scales = make_parameter(spec.scales, n, 1);
    draw_scales(scales, spec.scale_values, random);
    return;
  }

  for (int64_t col = 0; spec.pruned && col < k; ++col) {
    if (random.one_in(2)) prune(col);
  }
  ParameterSpec scales_spec = spec.scales;
  if (mxfp4) scales_spec.dtype = DType::kUInt8;
  scales = make_parameter(scales_spec, n, groups);
  draw_scales(scales, spec.scale_values, random);
  zeros = make_parameter(spec.zeros, n, groups);
  draw_zeros(zeros, spec.zero_values, format, random);
  offsets = make_parameter(spec.offsets, n, groups);
  offsets.generate([&](int64_t, int64_t) { return single(0.1 * random.bell()); });
  if (spec.g_idx != GroupIndex::kAbsent) {
    g_idx = Tensor(spec.g_idx_dtype, 1, k, spec.g_idx_placement);
    draw_groups(g_idx, spec.g_idx, members, random);
  }
  for (int64_t row = 0; spec.few_hot && row < n; row += 3) {
    const int odds = random.pick({1, 8, 64});
    for (int64_t col = 0; col < k; ++col) {
      if (!may_be_small(col) || !random.one_in(odds)) clear_code(row, col);
    }
  }
}

QuantizedWeight Weight::view() const {
  return {format,         codes.view(), scales.view(), zeros.view(),
          offsets.view(), g_idx.view(), group_size,    in_features};
}

void Weight::prune(int64_t k) {
  for (int64_t n = 0; n < codes.rows(); ++n) clear_code(n, k);
}

void Weight::clear_code(int64_t n, int64_t k) {
  const FormatFacts& facts = facts_of(format);
  if (facts.bits % 4 != 0) return;
  double zero = format == Format::kNf4 ? 7 : facts.zero;
  if (zeros.present()) {
    int64_t group = group_size == 0 ? 0 : k / group_size;
    if (g_idx.present()) group = static_cast<int64_t>(g_idx.get(0, k));
    zero = zeros.get(zeros.rows() == 1 ? 0 : n, zeros.cols() == 1 ? 0 : group);
  }
  const double lowest = facts.bits == 8 ? -128 : 0;
  set_code(n, k,
           static_cast<int>(std::clamp(std::round(zero), lowest, lowest + (1 << facts.bits) - 1)));
}

void Weight::set_code(int64_t n, int64_t k, int code) {
  if (facts_of(format).bits == 8) {
    codes.set(n, k, code);
    return;
  }
  const auto pair = static_cast<int>(codes.get(n, k / 2));
  codes.set(n, k / 2, k % 2 == 0 ? (pair & 0xF0) | code : (pair & 0x0F) | code << 4);
}

Call::Call(const Spec& spec) : spec(spec), y(spec.y_dtype, spec.m, spec.n, spec.y_placement) {
  Random random(spec.seed);
  weight = Weight(spec.weight, spec.n, spec.k, random);
  if (spec.bias.extent != Extent::kAbsent) {
    bias = Tensor(spec.bias.dtype, 1, spec.n, spec.bias.placement);
    bias.generate([&](int64_t, int64_t) { return single(random.bell()); });
  }
  // x is drawn last and row by row, so a problem with fewer rows has the same first ones.
  if (spec.mxfp4_x) {
    WeightSpec x_spec;
    x_spec.format = Format::kMxfp4;
    x_spec.codes = x_spec.scales.placement = spec.x_placement;
    if (spec.x_values == Values::kNonFinite) x_spec.scale_values = Scales::kOneNan;
    mxfp4_x = Weight(x_spec, spec.m, spec.k, random);
  } else {
    x = Tensor(spec.x_dtype, spec.m, spec.k, spec.x_placement);
    draw_rows(x, spec.x_values, random);
  }
}

Options Call::options() const {
  Options options;
  options.bias = bias.view();
  options.precision = spec.precision;
  options.batch_invariant = spec.batch_invariant;
  options.threads = spec.threads;
  return options;
}

}  // namespace woq::test
