#include "base/json.h"

#include <charconv>

#include "base/refuse.h"

namespace woq {

class Json::Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Json document() {
    take("\xEF\xBB\xBF");  // some editors add a byte order mark
    Json root = value(0);
    skip_space();
    if (at_ != text_.size()) fail("the end");
    return root;
  }

 private:
  static constexpr int kMaxDepth = 16;

  [[noreturn]] void fail(const char* wanted) const {
    refuse("it is not JSON: ", wanted, " should be at byte ", at_);
  }

  bool take(std::string_view word) {
    if (text_.substr(at_, word.size()) != word) return false;
    at_ += word.size();
    return true;
  }

  bool take_any(std::string_view characters) {
    if (at_ == text_.size() || characters.find(text_[at_]) == std::string_view::npos) return false;
    ++at_;
    return true;
  }

  void skip_space() {
    while (take_any(" \t\r\n")) {
    }
  }

  bool take_after_space(std::string_view word) {
    skip_space();
    return take(word);
  }

  void digits() {
    const size_t start = at_;
    while (take_any("0123456789")) {
    }
    if (at_ == start) fail("a value");
  }

  void number() {
    take("-");
    if (!take("0")) digits();
    if (take(".")) digits();
    if (take_any("eE")) {
      take_any("+-");
      digits();
    }
  }

  uint32_t code_unit() {
    const std::string_view hex = text_.substr(at_, 4);
    uint32_t unit = 0;
    const char* end = std::from_chars(hex.data(), hex.data() + hex.size(), unit, 16).ptr;
    if (end - hex.data() != 4) fail("four hexadecimal digits");
    at_ += 4;
    return unit;
  }

  void append_code_point(std::string& out) {
    uint32_t point = code_unit();
    if (point >> 10 == 0xD800 >> 10 && take("\\u")) {
      point = 0x10000 + ((point & 0x3FF) << 10 | (code_unit() & 0x3FF));
    }
    constexpr uint32_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
    const int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    out += static_cast<char>(kLeads[more] | point >> (6 * more));
    for (int i = more - 1; i >= 0; --i) out += static_cast<char>(0x80 | (point >> (6 * i) & 0x3F));
  }

  // After the opening quote.
  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
    std::string out;
    while (!take("\"")) {
      if (at_ == text_.size() || static_cast<unsigned char>(text_[at_]) < ' ') fail("a quote");
      if (!take("\\")) {
        out += text_[at_++];
      } else if (take("u")) {
        append_code_point(out);
      } else if (take_any(kEscapes)) {
        out += kMeanings[kEscapes.find(text_[at_ - 1])];
      } else {
        fail("an escape");
      }
    }
    return out;
  }

  void fill(Json& parent, int depth) {
    const bool named = parent.kind_ == Kind::kObject;
    const char* close = named ? "}" : "]";
    if (depth == kMaxDepth) refuse("it is nested more than ", kMaxDepth, " deep");
    if (take_after_space(close)) return;
    do {
      std::string name;
      if (named) {
        if (!take_after_space("\"")) fail("a name");
        name = string();
        if (!take_after_space(":")) fail("a colon");
      }
      parent.items_.push_back(value(depth + 1));
      parent.items_.back().name_ = std::move(name);
    } while (take_after_space(","));
    if (!take(close)) fail(close);
  }

  Json value(int depth) {
    skip_space();
    const size_t start = at_;
    Json json;
    if (take_any("{[")) {
      json.kind_ = text_[start] == '{' ? Kind::kObject : Kind::kArray;
      fill(json, depth);
    } else if (take("\"")) {
      json.kind_ = Kind::kText;
      json.text_ = string();
    } else if (!take("null")) {
      json.kind_ = take("true") || take("false") ? Kind::kFlag : Kind::kNumber;
      if (json.kind_ == Kind::kNumber) number();
      json.text_ = text_.substr(start, at_ - start);
    }
    return json;
  }

  std::string_view text_;
  size_t at_ = 0;
};

Json Json::parse(std::string_view text) { return Parser(text).document(); }

const Json* Json::find(std::string_view name) const {
  if (kind_ != Kind::kObject) refuse("an object with ", quote(name), " is wanted");
  for (auto item = items_.rbegin(); item != items_.rend(); ++item) {
    if (item->name_ == name) return &*item;
  }
  return nullptr;
}

const Json& Json::operator[](std::string_view name) const {
  const Json* member = find(name);
  if (member == nullptr) refuse(quote(name), " is missing");
  return *member;
}

const std::vector<Json>& Json::items() const {
  if (kind_ != Kind::kArray && kind_ != Kind::kObject) refuse(quote(name_), " must hold items");
  return items_;
}

const std::string& Json::text() const {
  if (kind_ != Kind::kText) refuse(quote(name_), " must be a string");
  return text_;
}

bool Json::flag() const {
  if (kind_ != Kind::kFlag) refuse(quote(name_), " must be true or false");
  return text_ == "true";
}

int64_t Json::integer(int64_t least, int64_t most) const {
  int64_t value = 0;
  const char* end = text_.data() + text_.size();
  const auto [stop, error] = std::from_chars(text_.data(), end, value);
  if (kind_ != Kind::kNumber || error != std::errc() || stop != end || value < least ||
      value > most) {
    refuse(quote(name_), " must be an integer from ", least, " to ", most);
  }
  return value;
}

std::string quote(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) {
    if (static_cast<unsigned char>(c) < ' ') {
      out += c < 16 ? "\\u000" : "\\u001";
      out += "0123456789abcdef"[c % 16];
    } else {
      if (c == '"' || c == '\\') out += '\\';
      out += c;
    }
  }
  return out + '"';
}

}  // namespace woq
