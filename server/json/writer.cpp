#include "troupe/server/json/writer.hpp"

#include <array>
#include <charconv>
#include <cmath>

namespace troupe::json {
namespace {

struct utf8_sequence {
  std::size_t length = 1;  ///< If invalid, of the longest start of a character, and at least 1.
  bool valid = false;
};

/// Reads the character at the start of `bytes`, by table 3-7 of the Unicode standard.
utf8_sequence first_character(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0xC2 || lead > 0xF4) {
    return {1, lead < 0x80};
  }
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (std::size_t index = 1; index < length; ++index) {
    const unsigned next = index < bytes.size() ? static_cast<unsigned char>(bytes[index]) : 0;
    if (next < low || next > high) {
      return {index, false};
    }
    low = 0x80;
    high = 0xBF;
  }
  return {length, true};
}

void append_escape(std::string& out, unsigned char character) {
  constexpr std::string_view hex = "0123456789abcdef";
  if (character == '\n') {
    out += "\\n";
  } else if (character < 0x20) {
    out += {'\\', 'u', '0', '0', hex[character >> 4U], hex[character & 15U]};
  } else {
    out += {'\\', static_cast<char>(character)};
  }
}

/// Some clients split a stream at these, as Python's `splitlines` does.
std::string_view line_break_escape(std::string_view character) {
  return character == "\xC2\x85"       ? "\\u0085"
         : character == "\xE2\x80\xA8" ? "\\u2028"
         : character == "\xE2\x80\xA9" ? "\\u2029"
                                       : character;
}

void append_quoted(std::string& out, std::string_view text) {
  out += '"';
  std::size_t plain_from = 0;
  for (std::size_t at = 0; at < text.size();) {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\') {
      ++at;
      continue;
    }
    out += text.substr(plain_from, at - plain_from);
    const auto [length, valid] = first_character(text.substr(at));
    if (byte < 0x80) {
      append_escape(out, byte);
    } else {
      out += valid ? line_break_escape(text.substr(at, length)) : "\xEF\xBF\xBD";
    }
    plain_from = at += length;
  }
  out += text.substr(plain_from);
  out += '"';
}

template <class Number>
std::string shortest_text(Number number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

/// Keeps a fraction or an exponent, so that typed clients read a float.
template <class Real>
std::string real_text(Real number) {
  auto text = shortest_text(std::isfinite(number) ? number : Real{-9999});
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

}  // namespace

bool is_valid_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto [length, valid] = first_character(bytes);
    if (!valid) {
      return false;
    }
    bytes.remove_prefix(length);
  }
  return true;
}

writer& writer::key(std::string_view name) {
  return value(name).close(':');
}

writer& writer::value(std::string_view text) {
  separate();
  append_quoted(text_, text);
  return *this;
}

writer& writer::value(float number) {
  return raw(real_text(number));
}

writer& writer::value(double number) {
  return raw(real_text(number));
}

writer& writer::integer(std::int64_t number) {
  return raw(shortest_text(number));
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
