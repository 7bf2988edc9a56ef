#include "troupe/actors/tokenizer/text/normal_form.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include <utf8proc.h>

#include "troupe/config/support/utf8.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {
namespace {

constexpr auto nfc = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

/// Whether a character stays as it is unless a mark follows, and never joins the one before it.
/// These are only the commonest, and U+11A7, which utf8proc 2.8 takes for a part of a syllable.
bool starts_afresh(char32_t character) {
  return character < 0x300 || (character >= 0x4E00 && character <= 0x9FFF) || character == 0x11A7;
}

int combining_class(utf8proc_int32_t character) {
  return utf8proc_get_property(character)->combining_class;
}

/// utf8proc's own way to put marks in order takes quadratic time.
void order_marks(std::vector<utf8proc_int32_t>& characters) {
  for (auto first = characters.begin(); first != characters.end();) {
    const auto last = std::find_if(first + 1, characters.end(),
                                   [](auto character) { return combining_class(character) == 0; });
    if (last - first > 1) {
      std::stable_sort(first, last, [](auto left, auto right) {
        return combining_class(left) < combining_class(right);
      });
    }
    first = last;
  }
}

void append_composed(std::string_view text, std::vector<utf8proc_int32_t>& characters,
                     std::string& output) {
  characters.clear();
  while (!text.empty()) {
    std::array<utf8proc_int32_t, 4> parts{};  // No canonical decomposition is longer.
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(take_character(text)),
                                               parts.data(), parts.size(), nfc, nullptr);
    TROUPE_ENSURE(count > 0 && count <= std::ssize(parts));
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
  }
  order_marks(characters);
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), nfc));
  for (const auto character : characters) {
    append_character(character, output);
  }
}

/// Takes characters for as long as `starts_afresh` is `afresh` for them.
std::string_view take_while(bool afresh, std::string_view& text) {
  const auto whole = text;
  for (auto rest = text; !rest.empty() && starts_afresh(take_character(rest)) == afresh;) {
    text = rest;
  }
  return whole.substr(0, whole.size() - text.size());
}

}  // namespace

std::string to_nfc(std::string_view text) {
  std::string output;
  output.reserve(text.size());
  std::vector<utf8proc_int32_t> scratch;
  while (true) {
    const auto settled = take_while(true, text);
    if (text.empty()) {
      output += settled;
      return output;
    }
    // The last settled character may take the marks that follow.
    const auto base = settled.substr(settled.size() - last_character_size(settled));
    output += settled.substr(0, settled.size() - base.size());
    append_composed({base.data(), base.size() + take_while(false, text).size()}, scratch, output);
  }
}

}  // namespace troupe::tokenizer
