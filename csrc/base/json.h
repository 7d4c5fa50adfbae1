// A reader of JSON. nlohmann/json would have to be installed or fetched first, and the library
// must build with nothing but a compiler.
#ifndef WOQ_BASE_JSON_H_
#define WOQ_BASE_JSON_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace woq {

// Whatever is malformed, missing or of the wrong kind throws std::invalid_argument.
class Json {
 public:
  static Json parse(std::string_view text);

  // The members of an object. Of two with one name, the last counts.
  const Json* find(std::string_view name) const;
  const Json& operator[](std::string_view name) const;

  // Those of an array or of an object.
  const std::vector<Json>& items() const;
  const std::string& name() const { return name_; }

  const std::string& text() const;
  bool flag() const;
  int64_t integer(int64_t least, int64_t most) const;

 private:
  enum class Kind : uint8_t { kNull, kFlag, kNumber, kText, kArray, kObject };
  class Parser;

  Kind kind_ = Kind::kNull;
  std::string name_;  // of a member
  std::string text_;  // of a string, and of a number or a literal as it is written
  std::vector<Json> items_;
};

// `text` as a JSON string.
std::string quote(std::string_view text);

}  // namespace woq

#endif  // WOQ_BASE_JSON_H_
