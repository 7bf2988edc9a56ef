#include "troupe/server/json/writer.hpp"

#include <array>
#include <charconv>
#include <cmath>

#include <fmt/core.h>

#include "troupe/config/support/utf8.hpp"

namespace troupe::json {
namespace {

/// Some clients split a stream at the last three, as Python's `splitlines` does.
bool needs_escape(char32_t character) {
  return character < 0x20 || character == '"' || character == '\\' || character == 0x85 ||
         character == 0x2028 || character == 0x2029;
}

void append_escape(std::string& out, std::uint32_t character) {
  if (const auto index = std::u32string_view(U"\n\r\t\"\\").find(character);
      index != std::u32string_view::npos) {
    out += {'\\', "nrt\"\\"[index]};
  } else {
    out += fmt::format("\\u{:04x}", character);
  }
}

/// `text` is valid UTF-8.
void append_quoted(std::string& out, std::string_view text) {
  out += '"';
  auto unwritten = text;
  while (!text.empty()) {
    const auto plain = unwritten.substr(0, unwritten.size() - text.size());
    if (const auto character = take_character(text); needs_escape(character)) {
      append_escape(out.append(plain), character);
      unwritten = text;
    }
  }
  out.append(unwritten) += '"';
}

/// Keeps a fraction or an exponent, so that typed clients read a float.
template <class Real>
std::string real_text(Real number) {
  std::array<char, 32> digits{};
  const auto finite = std::isfinite(number) ? number : Real{-9999};
  const std::string text(digits.begin(), std::to_chars(digits.begin(), digits.end(), finite).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

}  // namespace

writer& writer::key(std::string_view name) {
  return value(name).close(':');
}

writer& writer::value(std::string_view text) {
  separate();
  is_valid_utf8(text) ? append_quoted(text_, text) : append_quoted(text_, to_valid_utf8(text));
  return *this;
}

writer& writer::value(float number) {
  return raw(real_text(number));
}

writer& writer::value(double number) {
  return raw(real_text(number));
}

writer& writer::raw(std::string_view text) {
  if (!text.empty()) {
    separate();
    text_ += text;
  }
  return *this;
}

void writer::separate() {
  if (!text_.empty() && text_.back() != '{' && text_.back() != '[' && text_.back() != ':') {
    text_ += ',';
  }
}

writer& writer::open(char bracket) {
  separate();
  text_ += bracket;
  return *this;
}

writer& writer::close(char bracket) {
  text_ += bracket;
  return *this;
}

}  // namespace troupe::json
