#include "plan/tuning_json.h"

#include <iomanip>
#include <limits>

#include "base/names.h"
#include "base/refuse.h"
#include "base/rounding.h"

namespace woq {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int kMaxNesting = 16;

// nlohmann/json has no such limit, and takes some 70 bytes for each open bracket.
void check_nesting(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string) depth += int{c == '[' || c == '{'} - int{c == ']' || c == '}'};
    if (depth > kMaxNesting) refuse("it is nested more than ", kMaxNesting, " deep");
  }
}

TuningTable::Key read_key(const Json& entry) {
  return {integer_member(entry, "threads", 1, kLargest),
          format_named("format", text_member(entry, "format")),
          integer_member(entry, "group_size", 0, kMaxFeatures),
          integer_member(entry, "m", 1, kLargest),
          integer_member(entry, "n", 1, kMaxFeatures),
          round_up(integer_member(entry, "k", 1, kMaxFeatures), kernel::kStep),
          &engine_named("default_engine", text_member(entry, "default_engine"))};
}

}  // namespace

Json parse_json(std::string_view text) {
  check_nesting(text);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    // The message ends with the last token, which may be as long as the text.
    refuse("it is not JSON: ", std::string_view(error.what()).substr(0, 200));
  }
}

const Json& member(const Json& object, const char* name) {
  const auto found = object.find(name);
  if (found == object.end()) refuse(std::quoted(name), " is missing");
  return *found;
}

const std::string& text_member(const Json& object, const char* name) {
  const Json& value = member(object, name);
  if (!value.is_string()) refuse(std::quoted(name), " must be a string");
  return value.get_ref<const std::string&>();
}

bool flag_member(const Json& object, const char* name) {
  const Json& value = member(object, name);
  if (!value.is_boolean()) refuse(std::quoted(name), " must be true or false");
  return value.get<bool>();
}

int64_t integer_member(const Json& object, const char* name, int64_t least, int64_t most) {
  const Json& value = member(object, name);
  // Compared as doubles, since the largest unsigned integers would wrap.
  if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
      value.get<double>() > static_cast<double>(most)) {
    refuse(std::quoted(name), " must be an integer from ", least, " to ", most);
  }
  return value.get<int64_t>();
}

Choices read_choices(const Json& plan) {
  const auto size = [&](const char* name) {
    return static_cast<int32_t>(integer_member(plan, name, 0, kLargest));
  };
  const Choices choices{
      &engine_named("engine", text_member(plan, "engine")),
      size("mc"),
      size("nc"),
      size("kc"),
      flag_member(plan, "fused"),
      order_named("order", text_member(plan, "order")),
      flag_member(plan, "split_k"),
      size("threads"),
      size("domain_chunk"),
      plan.contains("prefetch") ? size("prefetch") : 0,
      plan.contains("streams") ? std::optional(flag_member(plan, "streams")) : std::nullopt};
  if (!is_in_range(choices)) refuse("the plan ", write_choices(choices).dump(), " is out of range");
  return choices;
}

Json write_choices(const Choices& choices) {
  Json plan = {{"engine", name_of(*choices.engine)},
               {"mc", choices.mc},
               {"nc", choices.nc},
               {"kc", choices.kc},
               {"fused", choices.fused},
               {"order", name_of(choices.order)},
               {"split_k", choices.split_k},
               {"threads", choices.threads},
               {"domain_chunk", choices.domain_chunk},
               {"prefetch", choices.prefetch}};
  if (choices.streams) plan["streams"] = *choices.streams;
  return plan;
}

TuningTable parse_tuning_table(std::string_view text, std::string_view cpu) {
  const Json root = parse_json(text);
  if (const int64_t version = integer_member(root, "version", 0, kLargest);
      version != kTuningVersion) {
    refuse("it has version ", version, "; this release reads version ", kTuningVersion);
  }
  TuningTable table;
  const auto read_each = [&](const char* list, auto read) {
    const Json& entries = member(root, list);
    if (!entries.is_structured()) refuse(std::quoted(list), " must be a list");
    for (const Json& entry : entries) {
      try {
        if (text_member(entry, "cpu") == cpu) read(entry);
      } catch (const std::invalid_argument& error) {
        if (table.complaint.empty()) table.complaint = error.what();
      }
    }
  };
  read_each("plans", [&](const Json& entry) {
    const Choices choices = read_choices(member(entry, "plan"));
    table.plans.insert_or_assign(read_key(entry), choices);
  });
  read_each("peaks", [&](const Json& entry) {
    const auto peak = static_cast<double>(integer_member(entry, "mflops", 1, kLargest));
    table.peaks[&engine_named("engine", text_member(entry, "engine"))] = peak;
  });
  return table;
}

}  // namespace woq
