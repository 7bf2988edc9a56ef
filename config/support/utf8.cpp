#include "troupe/config/support/utf8.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

#include <simdjson.h>
#include <utf8proc.h>

namespace troupe {
namespace {

constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

/// The bytes in the character that `lead` starts, or 0 if it starts none.
std::size_t character_size(unsigned char lead) {
  if (lead < 0x80) {
    return 1;
  }
  if (lead < 0xC2 || lead > 0xF4) {
    return 0;
  }
  return lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

/// Whether `next` may follow `start`, the first bytes of a character. The narrower ranges of a
/// second byte rule out overlong forms, surrogates and values past U+10FFFF.
bool continues(std::string_view start, unsigned char next) {
  const auto lead = start.size() == 1 ? static_cast<unsigned char>(start.front()) : 0;
  const int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  return next >= lowest && next <= highest;
}

}  // namespace

std::string utf8_assembler::push(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    if (!unfinished_.empty() && !continues(unfinished_, byte)) {
      text += flush();
    }
    unfinished_ += byte;
    const auto size = character_size(unfinished_.front());
    if (size == 0) {
      text += flush();
    } else if (size == unfinished_.size()) {
      text += unfinished_;
      unfinished_.clear();
    }
  }
  return text;
}

std::string utf8_assembler::flush() {
  if (unfinished_.empty()) {
    return {};
  }
  unfinished_.clear();
  return std::string(replacement_character);
}

bool is_valid_utf8(std::string_view bytes) {
  return simdjson::validate_utf8(bytes.data(), bytes.size());
}

std::string to_valid_utf8(std::string_view bytes) {
  if (is_valid_utf8(bytes)) {
    return std::string(bytes);
  }
  utf8_assembler assembler;
  auto text = assembler.push(bytes);
  text += assembler.flush();
  return text;
}

char32_t take_character(std::string_view& text) {
  utf8proc_int32_t character = static_cast<unsigned char>(text.front());
  const auto size = character < 0x80
                        ? 1
                        : utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                           std::ssize(text), &character);
  text.remove_prefix(std::max<utf8proc_ssize_t>(size, 1));
  return size > 0 ? character : U'\uFFFD';
}

std::size_t last_character_size(std::string_view text) {
  for (auto size = std::min<std::size_t>(text.size(), 4); size > 1; --size) {
    auto tail = text.substr(text.size() - size);
    take_character(tail);
    if (tail.empty()) {
      return size;
    }
  }
  return text.empty() ? 0 : 1;
}

void append_character(char32_t character, std::string& text) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

}  // namespace troupe
