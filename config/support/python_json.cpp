#include "troupe/config/support/python_json.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>

namespace troupe {
namespace {

bool is_long_integer(std::string_view number) {
  std::int64_t ignored = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), ignored);
  return error == std::errc::result_out_of_range && end == number.data() + number.size();
}

std::string wrap_long_integers(std::string_view text, std::string_view before,
                               std::string_view after) {
  std::string json;
  while (!text.empty()) {
    const auto size =
        text.starts_with('"') ? json_string_size(text) : text.find_first_not_of("0123456789.eE+-");
    const auto word = text.substr(0, std::max<std::size_t>(size, 1));
    text.remove_prefix(word.size());
    if (is_long_integer(word)) {
      json.append(before).append(word).append(after);
    } else {
      json += word;
    }
  }
  return json;
}

}  // namespace

std::size_t json_string_size(std::string_view text) {
  std::size_t at = 1;
  while (at < text.size() && text[at] != '"') {
    at += text[at] == '\\' ? 2 : 1;
  }
  return std::min(at + 1, text.size());
}

std::string standard_json(std::string_view text) {
  return wrap_long_integers(text, "", ".0");
}

std::string quote_long_integers(std::string_view text) {
  return wrap_long_integers(text, "\"", "\"");
}

}  // namespace troupe
