#include "base/names.h"

#include <iterator>

#include "base/refuse.h"
#include "tables.h"

namespace woq {
namespace {

// Each in the order of its enumeration.
constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "float64", "int8",
                                       "uint8",   "int16",    "int32",   "int64"};
constexpr const char* kPrecisionNames[] = {"auto", "exact", "int16", "int8", "bf16"};
constexpr const char* kArithmeticNames[] = {"fp32",        "int16",         "int8",
                                            "bf16",        "folded_bf16",   "folded_int16",
                                            "folded_int8", "winograd_int16"};
constexpr const char* kOrderNames[] = {"vertical", "horizontal"};

const char* name_in(const char* row) { return row; }
const char* name_in(const FormatInfo& row) { return row.name; }
std::string name_in(const Engine& row) { return name_of(row); }

template <typename Row, size_t kCount>
size_t row_named(const Row (&table)[kCount], const char* what, std::string_view name) {
  for (size_t i = 0; i < kCount; ++i) {
    if (name == name_in(table[i])) return i;
  }
  std::string choices = name_in(table[0]);
  for (size_t i = 1; i < kCount; ++i) {
    choices.append(i + 1 < kCount ? ", " : " or ").append(name_in(table[i]));
  }
  // The name may come from a file, and the message goes to a terminal.
  std::string shown(name.substr(0, 100));
  for (char& c : shown) c = static_cast<unsigned char>(c) < ' ' ? '?' : c;
  refuse(what, " is '", shown, "'; it must be ", choices);
}

}  // namespace

const char* name_of(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kDTypeNames) ? kDTypeNames[index] : "unknown";
}

const char* name_of(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }
const char* name_of(Arithmetic arithmetic) {
  return kArithmeticNames[static_cast<int>(arithmetic)];
}
const char* name_of(kernel::LoopOrder order) { return kOrderNames[static_cast<int>(order)]; }

std::string name_of(const Engine& engine) {
  return std::string(name_of(engine.isa)) + ' ' + name_of(engine.arithmetic);
}

Format format_named(const char* what, std::string_view name) {
  return static_cast<Format>(row_named(kFormats, what, name));
}

Precision precision_named(const char* what, std::string_view name) {
  return static_cast<Precision>(row_named(kPrecisionNames, what, name));
}

Isa isa_named(const char* what, std::string_view name) {
  return static_cast<Isa>(row_named(kIsaNames, what, name));
}

kernel::LoopOrder order_named(const char* what, std::string_view name) {
  return static_cast<kernel::LoopOrder>(row_named(kOrderNames, what, name));
}

const Engine& engine_named(const char* what, std::string_view name) {
  return kEngines[row_named(kEngines, what, name)];
}

}  // namespace woq
