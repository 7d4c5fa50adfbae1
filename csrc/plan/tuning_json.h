// The tuning table and its plans as JSON. nlohmann/json is slow to compile, so include this
// sparingly.
#ifndef WOQ_PLAN_TUNING_JSON_H_
#define WOQ_PLAN_TUNING_JSON_H_

#include <nlohmann/json.hpp>

#include "plan/tuning.h"

namespace woq {

using Json = nlohmann::json;

// Each of these throws std::invalid_argument, with the member's name where there is one.
Json parse_json(std::string_view text);
const Json& member(const Json& object, const char* name);
const std::string& text_member(const Json& object, const char* name);
bool flag_member(const Json& object, const char* name);
int64_t integer_member(const Json& object, const char* name, int64_t least, int64_t most);

Choices read_choices(const Json& plan);
Json write_choices(const Choices& choices);

}  // namespace woq

#endif  // WOQ_PLAN_TUNING_JSON_H_
