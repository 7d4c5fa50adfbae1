#include "weight/validate.h"

#include <iterator>
#include <string>
#include <vector>

#include "contract.h"
#include "weight/check.h"
#include "weight/elements.h"
#include "weight/layout.h"

namespace woq {
namespace {

constexpr const char* kParameterNames[kParameters] = {"scales", "zeros", "offsets"};

int64_t in_features_of(const QuantizedWeight& weight) {
  const FormatInfo& info = info_of(weight.format);
  const int64_t bytes = weight.codes.cols;
  if (bytes > info.code_bytes(2 * kMaxFeatures)) {
    refuse("codes has shape ", shape_of(weight.codes), "; the limit for K is ", kMaxFeatures);
  }
  if (info.block != nullptr && bytes % info.block->bytes != 0) {
    refuse("codes has shape ", shape_of(weight.codes), "; a row of ", info.name,
           " is whole blocks of ", info.block->bytes, " bytes");
  }
  const int64_t most = info.features_in(bytes);
  if (weight.in_features == -1) return most;
  const int64_t least = bytes == 0 ? 0 : info.features_in(bytes - 1) + 1;
  if (weight.in_features < least || weight.in_features > most) {
    refuse("in_features is ", weight.in_features, ", but ", info.name, " codes of shape ",
           shape_of(weight.codes), " hold K=", most,
           least == most       ? ""
           : least == most - 1 ? " or one less"
                               : " or down to " + std::to_string(least));
  }
  return weight.in_features;
}

void check_parameter(const QuantizedWeight& weight, int parameter) {
  const char* name = kParameterNames[parameter];
  const ConstMatrix& values = weight.*kParameterOf[parameter];
  check_view(name, values);
  check_parameter_type(weight.format, parameter, values.dtype);
  const int64_t n = weight.codes.rows;
  const int64_t groups = count_groups(weight.in_features, weight.group_size);
  if (values.rows == 1 && values.cols == 1) return;
  if (info_of(weight.format).block != nullptr && (values.rows != n || values.cols != 1)) {
    refuse(name, " has shape ", shape_of(values), "; ", info_of(weight.format).name,
           " needs one for the tensor, or [", n, ", 1]");
  }
  if (values.rows == n && (values.cols == 1 || values.cols == groups)) return;
  refuse(
      name, " has shape ", shape_of(values), "; K=", weight.in_features, " with ",
      weight.group_size == 0 ? "no group_size" : "group_size=" + std::to_string(weight.group_size),
      " needs [", n, ", ", groups, "]");
}

void check_g_idx(const QuantizedWeight& weight) {
  const ConstMatrix& g_idx = weight.g_idx;
  const int64_t k = weight.in_features;
  if (info_of(weight.format).block != nullptr) {
    refuse("g_idx was given, but the groups of ", info_of(weight.format).name,
           " are in its blocks");
  }
  check_view("g_idx", g_idx);
  if (is_float(g_idx.dtype)) {
    refuse("g_idx has dtype ", name_of(g_idx.dtype), "; it must hold integers");
  }
  if (g_idx.rows != 1 || g_idx.cols != k) {
    refuse("g_idx has shape ", shape_of(g_idx), "; K=", k, " needs [1, ", k, "]");
  }
  if (weight.group_size == 0) refuse("g_idx needs a group_size");
  const int64_t groups = count_groups(k, weight.group_size);
  std::vector<int32_t> members(groups);
  for (int64_t i = 0; i < k; ++i) {
    const int64_t group = load_integer(g_idx, 0, i);
    if (group < 0 || group >= groups) {
      refuse("g_idx[", i, "] is ", group, "; K=", k, " with group_size=", weight.group_size,
             " has groups 0 to ", groups - 1);
    }
    if (++members[group] > weight.group_size) {
      refuse("g_idx gives group ", group, " more members than group_size=", weight.group_size);
    }
  }
}

}  // namespace

void check_format(Format format) {
  if (static_cast<size_t>(format) >= std::size(kFormats)) {
    refuse("format is ", static_cast<int>(format), ", which this release does not know");
  }
}

DType code_type(Format format) {
  const FormatInfo& info = info_of(format);
  const bool is_signed = info.bits == 8 && info.map == ValueMap::kLinear && info.block == nullptr;
  return is_signed ? DType::kInt8 : DType::kUInt8;
}

void check_sizes(Format format, int64_t n, int64_t k, int64_t group_size) {
  check_format(format);
  if (n < 0 || n > kMaxFeatures || k < 0 || k > kMaxFeatures) {
    refuse("the weight has N=", n, " and K=", k, "; the limit for each is ", kMaxFeatures);
  }
  if (group_size < 0 || group_size > kMaxFeatures || group_size % kernel::kStep != 0) {
    refuse("group_size is ", group_size, "; it must be a positive multiple of ", kernel::kStep,
           ", at most ", kMaxFeatures);
  }
  const FormatInfo& info = info_of(format);
  if (info.group_size != 0 && group_size != info.group_size) {
    refuse("group_size is ", group_size, "; ", info.name, " has groups of ", info.group_size);
  }
}

void check_parameter_type(Format format, int parameter, DType dtype) {
  const FormatInfo& info = info_of(format);
  const char* name = kParameterNames[parameter];
  if (!is_known(dtype)) refuse(name, " has the unknown dtype ", static_cast<int>(dtype));
  if (parameter == kZeros) {
    if (!info.takes_zeros) refuse("zeros were given, but ", info.name, " has no zero points");
  } else if (parameter == kScales ? !info.takes_scales : info.block != nullptr) {
    refuse(name, " were given, but ", info.name, " takes none beside its blocks");
  } else if (parameter == kScales && info.e8m0_scales) {
    if (dtype != DType::kUInt8) {
      refuse("scales has dtype ", name_of(dtype), "; ", info.name, " needs E8M0 bytes (uint8)");
    }
  } else if (!is_float(dtype)) {
    refuse(name, " has dtype ", name_of(dtype), "; it must be a floating-point type");
  }
}

QuantizedWeight validate(const QuantizedWeight& weight) {
  check_format(weight.format);
  check_view("codes", weight.codes);
  if (weight.codes.dtype != code_type(weight.format)) {
    refuse("codes has dtype ", name_of(weight.codes.dtype), "; ", info_of(weight.format).name,
           " needs ", name_of(code_type(weight.format)));
  }
  QuantizedWeight checked = weight;
  checked.in_features = in_features_of(weight);
  if (checked.group_size == 0) checked.group_size = info_of(weight.format).group_size;
  check_sizes(checked.format, checked.codes.rows, checked.in_features, checked.group_size);
  const bool takes_scales = info_of(weight.format).takes_scales;
  if (!takes_scales && checked.scales.cols == 0) checked.scales = {};
  for (int p = 0; p < kParameters; ++p) {
    if ((p == kScales && takes_scales) || (checked.*kParameterOf[p]).present()) {
      check_parameter(checked, p);
    }
  }
  if (checked.g_idx.present()) check_g_idx(checked);
  return checked;
}

}  // namespace woq
