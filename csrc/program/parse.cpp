// A program as text: words between white space. python/woqgemm/program/ writes it.
//
//   step:        product PRECISION INVARIANT x COUNT (packed bias y)...
//                        and where y is local, its epilogue: COUNT instruction...
//                experts PRECISION INVARIANT GATE ALPHA LIMIT x index weights packed extents
//                        bias bias bias y
//                attention SCALE SOFTCAP CAUSAL q k v mask sinks out
//                append added all
//                top SORTED x values columns
//                loop PARTS CHUNK LOCAL_BYTES COUNT instruction...
//   instruction: OPERATION PART_DIMENSION COUNT out operand...
//   operand:     none
//                at SLOT OFFSET DTYPE RANK SIZE... STRIDE...
//                local OFFSET DTYPE RANK SIZE... STRIDE...
//                described SLOT DTYPE
//                float VALUE
//                integer VALUE
//
// Offsets count bytes, and strides elements.
#include <algorithm>
#include <charconv>
#include <cstring>
#include <iterator>

#include "base/names.h"
#include "base/refuse.h"
#include "program/experts.h"
#include "program/program.h"
#include "weight/elements.h"

namespace woq::program {
namespace {

#define WOQ_NAME(name) #name,
constexpr std::string_view kOperationNames[] = {WOQ_LOOP_OPERATIONS(WOQ_NAME)};
#undef WOQ_NAME

constexpr int kDescribingArguments = 9;
constexpr int64_t kMostItems = int64_t{1} << 20;
constexpr int64_t kMostLocalBytes = int64_t{1} << 40;

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Program run() {
    while (skip_space(), !text_.empty()) program_.steps.push_back(step());
    return std::move(program_);
  }

 private:
  void skip_space() { text_.remove_prefix(std::min(text_.find_first_not_of(" \n"), text_.size())); }

  std::string_view word() {
    skip_space();
    if (text_.empty()) refuse("the program ends inside a step");
    const std::string_view found = text_.substr(0, text_.find_first_of(" \n"));
    text_.remove_prefix(found.size());
    return found;
  }

  template <typename T>
  T number() {
    const std::string_view text = word();
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size()) {
      refuse("the program has '", text, "' where it needs a number");
    }
    return value;
  }

  float real() { return static_cast<float>(number<double>()); }
  bool flag() { return between(0, 1) != 0; }

  int64_t between(int64_t least, int64_t most) {
    const auto value = number<int64_t>();
    if (value < least || value > most) {
      refuse("the program has ", value, " where it needs ", least, " to ", most);
    }
    return value;
  }

  template <size_t kCount>
  int choice(const std::string_view (&names)[kCount]) {
    const std::string_view name = word();
    const auto* found = std::find(std::begin(names), std::end(names), name);
    if (found == std::end(names)) refuse("the program has the unknown word '", name, "'");
    return static_cast<int>(found - names);
  }

  DType dtype() {
    const std::string_view name = word();
    for (int i = 0; is_known(static_cast<DType>(i)); ++i) {
      if (name == name_of(static_cast<DType>(i))) return static_cast<DType>(i);
    }
    refuse("the program has the unknown dtype '", name, "'");
  }

  int32_t slot(int arguments) {
    const int64_t index = between(0, kMostItems);
    program_.argument_count = std::max(program_.argument_count, index + arguments);
    return static_cast<int32_t>(index);
  }

  Operand operand(int least_rank, int most_rank) {
    constexpr std::string_view kKinds[] = {"none", "at", "described", "local", "float", "integer"};
    const int kind = choice(kKinds);
    Operand result;
    result.place = std::min(static_cast<Place>(kind), Place::kConstant);
    if (result.place == Place::kAbsent) return result;
    if (kKinds[kind] == "float") {
      const float value = real();
      std::memcpy(&result.offset, &value, sizeof(value));
    } else if (kKinds[kind] == "integer") {
      result.dtype = DType::kInt64;
      result.offset = number<int64_t>();
    } else if (result.place == Place::kDescribed) {
      result.slot = slot(kDescribingArguments);
      result.dtype = dtype();
    } else {
      if (result.place == Place::kArgument) result.slot = slot(1);
      result.offset = number<int64_t>();
      result.dtype = dtype();
      result.rank = static_cast<int32_t>(between(least_rank, most_rank));
      for (int i = 0; i < result.rank; ++i) result.sizes[i] = between(1, INT64_MAX);
      for (int i = 0; i < result.rank; ++i) {
        result.strides[i] = between(0, INT64_MAX / 8) * size_of(result.dtype);
      }
    }
    return result;
  }

  Operand matrix() { return operand(2, 2); }
  Operand heads() { return operand(4, 4); }
  Arithmetic arithmetic() { return {precision_named("precision", word()), flag()}; }

  ProductStep product() {
    ProductStep step{arithmetic(), matrix(), {}, {}};
    step.linears.resize(between(1, kMostItems));
    for (ProductStep::Linear& linear : step.linears) linear = {matrix(), matrix(), matrix()};
    if (step.linears[0].y.place != Place::kLocal) return step;
    step.epilogue = instructions(1);
    bool fits = step.linears.size() <= 2;
    for (size_t i = 0; i < step.linears.size(); ++i) {
      fits &= step.linears[i].y.offset == static_cast<int64_t>(i);
    }
    for (const Instruction& one : step.epilogue) {
      fits &= one.operation < Operation::sum && one.out.rank == 2;
      for (const Operand& o : {one.out, one.operands[0], one.operands[1], one.operands[2]}) {
        fits &= o.place != Place::kLocal || (o.offset >= 0 && o.offset < ProductStep::kMostBuffers);
      }
    }
    if (!fits) refuse("the program has an epilogue that a product cannot take");
    return step;
  }

  Gate gate() {
    const std::string_view name = word();
    const float alpha = real();
    return gate_named(name, alpha, real());
  }

  std::vector<Instruction> instructions(int64_t parts) {
    std::vector<Instruction> all(between(1, kMostItems));
    for (Instruction& one : all) {
      one.operation = static_cast<Operation>(choice(kOperationNames));
      one.part_dimension = static_cast<int32_t>(between(parts > 1 ? 0 : -1, kMaxRank - 1));
      one.operand_count = static_cast<int32_t>(between(1, 3));
      one.out = operand(2, kMaxRank);
      for (int i = 0; i < one.operand_count; ++i) {
        one.operands[i] = operand(one.out.rank, one.out.rank);
      }
      if (one.out.rank == 0 ||
          (one.part_dimension >= 0 && one.out.sizes[one.part_dimension] != parts)) {
        refuse("an instruction of the program does not have its loop's ", parts, " parts");
      }
      if (one.operation >= Operation::matrix_product) check_matrices(one);
    }
    return all;
  }

  static void check_matrices(const Instruction& one) {
    const int last = one.out.rank - 1;
    const Operand &a = one.operands[0], &b = one.operands[1];
    const auto has_dense_floats = [&](const Operand& m) {
      return m.dtype == DType::kFloat32 && m.strides[last] == 4 && m.sizes[last] % kMatrixCols == 0;
    };
    if (a.dtype != DType::kFloat32 || !has_dense_floats(b) || !has_dense_floats(one.out)) {
      refuse("the program has a matrix whose rows are not whole vectors of float32");
    }
  }

  LoopStep loop() {
    LoopStep step{between(1, INT64_MAX), between(1, INT64_MAX), between(0, kMostLocalBytes), 0, {}};
    step.instructions = instructions(step.parts);
    for (const Instruction& one : step.instructions) {
      const int rank = one.out.rank;
      int64_t elements = 1;
      for (int i = 0; i < rank; ++i) elements *= one.out.sizes[i];
      // Eight multiply-adds of a matrix take as long as one pointwise operation.
      const bool has_depth = one.operation >= Operation::matrix_product;
      step.operations += has_depth ? elements * one.operands[0].sizes[rank - 1] / 8 : elements;
    }
    return step;
  }

  // A braced list is evaluated from left to right.
  Step step() {
    const std::string_view kind = kStepNames[choice(kStepNames)];
    if (kind == "product") return product();
    if (kind == "experts") {
      return ExpertsStep{arithmetic(), gate(),   matrix(), matrix(),
                         matrix(),     matrix(), matrix(), {matrix(), matrix(), matrix()},
                         matrix()};
    }
    if (kind == "attention") {
      return AttentionStep{real(),  real(),  flag(),   heads(), heads(),
                           heads(), heads(), matrix(), heads()};
    }
    if (kind == "append") return AppendStep{heads(), heads()};
    if (kind == "top") return TopStep{flag(), matrix(), matrix(), matrix()};
    return loop();
  }

  std::string_view text_;
  Program program_;
};

}  // namespace

Program parse(std::string_view text) { return Parser(text).run(); }

}  // namespace woq::program
