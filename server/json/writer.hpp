// Writes JSON straight into a string, on one line.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace troupe::json {

/// Places the commas itself. Values written outside any array form a list without brackets, which
/// `raw` can later put into one.
class writer {
public:
  writer& begin_object() { return open('{'); }
  writer& end_object() { return close('}'); }
  writer& begin_array() { return open('['); }
  writer& end_array() { return close(']'); }
  writer& key(std::string_view name);

  /// Bytes that are not UTF-8 become U+FFFD, so the output is always valid.
  writer& value(std::string_view text);
  writer& value(const char* text) { return value(std::string_view(text)); }
  writer& value(bool truth) { return raw(truth ? "true" : "false"); }
  /// JSON has no infinity: anything that is not finite becomes -9999.0, as with OpenAI.
  writer& value(float number);
  writer& value(double number);
  writer& value(std::integral auto number) {
    return raw(std::to_string(static_cast<std::int64_t>(number)));
  }
  writer& null() { return raw("null"); }
  writer& string_or_null(std::string_view text) { return text.empty() ? null() : value(text); }

  template <class T>
  writer& value(const std::optional<T>& maybe) {
    return maybe ? value(*maybe) : null();
  }

  template <class T>
  writer& value(const std::vector<T>& items) {
    begin_array();
    for (const auto& item : items) {
      value(item);
    }
    return end_array();
  }

  template <class T>
  writer& field(std::string_view name, const T& content) {
    return key(name).value(content);
  }

  /// Adds text that is already JSON: a value, several, or none.
  writer& raw(std::string_view text);

  std::string_view text() const { return text_; }
  std::string take() { return std::exchange(text_, {}); }

private:
  void separate();
  writer& open(char bracket);
  writer& close(char bracket);

  std::string text_;
};

}  // namespace troupe::json
