// A call to woq_linear: its description, and operands that are made from the description.
#ifndef WOQ_TEST_SUPPORT_CALL_H_
#define WOQ_TEST_SUPPORT_CALL_H_

#include <woq/linear.h>

#include <cstdint>
#include <string>

#include "support/formats.h"
#include "support/random.h"
#include "support/tensor.h"

namespace woq::test {

enum class Extent : uint8_t { kAbsent, kScalar, kRow, kGroup };

struct ParameterSpec {
  Extent extent = Extent::kAbsent;
  DType dtype = DType::kFloat32;
  Placement placement;
};

enum class Scales : uint8_t { kAny, kPowersOfTwo, kOneNan, kWideRange };
// Integer types hold what they can of each kind.
enum class Zeros : uint8_t { kLikeCodes, kFractional, kFarOut };
// kUneven leaves groups short or empty, where K allows it.
enum class GroupIndex : uint8_t { kAbsent, kInOrder, kShuffled, kUneven };

// A format of blocks ignores what it cannot have.
struct WeightSpec {
  Format format = Format::kInt8;
  int64_t group_size = 0;
  Placement codes;
  ParameterSpec scales{Extent::kGroup, DType::kFloat32, {}};  // MXFP4 ignores the type
  ParameterSpec zeros;
  ParameterSpec offsets;
  Scales scale_values = Scales::kAny;
  bool pruned = false;   // half of the columns are zero, in the formats of whole bytes or nibbles
  bool few_hot = false;  // in those, a third of the rows are zero but where x may be small
  Zeros zero_values = Zeros::kLikeCodes;
  GroupIndex g_idx = GroupIndex::kAbsent;
  DType g_idx_dtype = DType::kInt32;
  Placement g_idx_placement;
};

enum class Values : uint8_t {
  kNormal,
  kPositive,   // nothing cancels, so the bound is tight against the result
  kSparse,     // mostly zeros
  kOutliers,   // a few values up to 100,000 times the rest
  kFewSmall,   // a few values far below the rest
  kFewHot,     // about two values in a row are not zero
  kWideRange,  // each value has its own exponent
  kExtreme,    // each row is tiny or huge
  kNonFinite,  // a NaN or an infinity in some rows
};

// The values of the operands follow from the seed, and do not depend on the placements.
struct Spec {
  uint64_t seed = 0;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  WeightSpec weight;
  bool packed = true;
  bool mxfp4_x = false;
  Values x_values = Values::kNormal;
  DType x_dtype = DType::kBFloat16;
  DType y_dtype = DType::kBFloat16;
  Placement x_placement;
  Placement y_placement;
  ParameterSpec bias;  // kRow, or absent
  Precision precision = Precision::kAuto;
  bool batch_invariant = false;
  int threads = 1;
};

std::string to_string(const Spec& spec);

struct Weight {
  Weight() = default;
  Weight(const WeightSpec& spec, int64_t n, int64_t k, Random& random);

  QuantizedWeight view() const;
  void set_code(int64_t n, int64_t k, int code);
  void prune(int64_t k);
  // Gives a code of a whole byte or nibble the value nearest to its zero point.
  void clear_code(int64_t n, int64_t k);

  Format format = Format::kInt8;
  int64_t group_size = 0;
  int64_t in_features = 0;
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Tensor offsets;
  Tensor g_idx;
};

// Tests may change the operands' values before they run it.
struct Call {
  explicit Call(const Spec& spec);

  Options options() const;

  Spec spec;
  Weight weight;
  Tensor x;
  Weight mxfp4_x;  // in place of x, if the spec says so
  Tensor bias;
  Tensor y;
};

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_CALL_H_
