#include "troupe/actors/tokenizer/chat/bare_value.hpp"

#include <algorithm>

#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/config/support/json_syntax.hpp"

namespace troupe::tokenizer {
namespace {

constexpr std::string_view quotes = "\"'";

/// Moves the string literal that `text` starts with to `json`. One that is left open stays so.
void respell_string(std::string_view& text, std::string& json) {
  const char quote = text.front();
  json += '"';
  std::size_t at = 1;
  for (; at < text.size() && text[at] != quote; ++at) {
    if (text[at] == '\\') {
      const auto escape = text.substr(at++, 2);
      json += escape == "\\'" ? "'" : escape == "\\x" ? "\\u00" : escape;
    } else {
      json += text[at] == '"' ? "\\\"" : text.substr(at, 1);
    }
  }
  json += at < text.size() ? "\"" : "";
  text.remove_prefix(std::min(at + 1, text.size()));
}

/// The narrowest of JSON Schema's types that `json` has. Empty if it is malformed.
std::string_view type_of(std::string_view json) {
  if (!json::describe_syntax_error(json::standard_json(json)).empty()) {
    return "";
  }
  switch (json.front()) {
    case '"':
      return "string";
    case '[':
      return "array";
    case '{':
      return "object";
    case 'n':
      return "null";
    case 't':
    case 'f':
      return "boolean";
    default:
      return json.find_first_of(".eE") == std::string_view::npos ? "integer" : "number";
  }
}

std::string_view trimmed(std::string_view text) {
  return trim_end(trim_start(text));
}

}  // namespace

std::string as_json_string(std::string_view text) {
  return std::string(jinja::to_json(jinja::value::text(text)).bytes());
}

std::string respell_python(std::string_view text) {
  std::string json;
  while (!text.empty()) {
    if (quotes.find(text.front()) != std::string_view::npos) {
      respell_string(text, json);
      continue;
    }
    const auto word =
        text.substr(0, std::max<std::size_t>(text.find_first_of("\"'{}[]:, \t\r\n"), 1));
    json += word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
    text.remove_prefix(word.size());
  }
  return json;
}

std::string bare_value_as_json(std::string_view text, std::span<const std::string> types) {
  const auto has = [&](std::string_view type) { return std::ranges::count(types, type) > 0; };
  const auto fits = [&](std::string_view type) {
    return has(type) || (type == "integer" && has("number"));
  };
  auto json = respell_python(trimmed(text));
  const auto type = type_of(json);
  if (type == "string" && !has("string")) {  // Such as "3", where a number is wanted.
    const auto quoted = jinja::from_json(json, jinja::template_origin);
    auto unquoted = respell_python(quoted ? trimmed(quoted->as_bytes()) : "");
    if (fits(type_of(unquoted))) {
      return unquoted;
    }
  }
  const bool is_other = !type.empty() && type != "string" && (fits(type) || !has("string"));
  return is_other ? json : as_json_string(text);
}

}  // namespace troupe::tokenizer
