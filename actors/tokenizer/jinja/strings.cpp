#include "troupe/actors/tokenizer/jinja/strings.hpp"

#include <cstring>
#include <set>

#include <utf8proc.h>

#include "troupe/config/support/utf8.hpp"

namespace troupe::jinja {
namespace {

constexpr auto npos = std::string_view::npos;

bool is_space(char32_t character) {
  return (character >= '\t' && character <= '\r') || (character >= 0x1C && character <= ' ') ||
         character == 0x85 ||
         *utf8proc_category_string(static_cast<utf8proc_int32_t>(character)) == 'Z';
}

template <class Test>
std::string_view skip_while(std::string_view text, Test test) {
  for (auto rest = text; !rest.empty() && test(take_character(rest));) {
    text = rest;
  }
  return text;
}

value::list split_at_spaces(const traced_text& text, std::int64_t most) {
  value::list words;
  for (auto rest = skip_while(text.bytes(), is_space); !rest.empty(); --most) {
    const auto after =
        skip_while(rest, [&](char32_t each) { return most == 0 || !is_space(each); });
    push(value(text.slice(rest.substr(0, rest.size() - after.size()))), words);
    rest = skip_while(after, is_space);
  }
  return words;
}

}  // namespace

std::size_t find_part(std::string_view text, std::string_view part, std::size_t start) {
  if (part.empty() || start >= text.size()) {
    return part.empty() ? start : npos;
  }
  const auto* found = memmem(text.data() + start, text.size() - start, part.data(), part.size());
  return found == nullptr ? npos : static_cast<const char*>(found) - text.data();
}

std::int64_t count_characters(std::string_view text) {
  std::int64_t count = 0;
  for (; !text.empty(); ++count) {
    take_character(text);
  }
  return count;
}

value::list split_characters(const traced_text& text) {
  value::list characters;
  for (auto rest = text.bytes(); !rest.empty();) {
    const auto before = rest;
    take_character(rest);
    push(value(text.slice(before.substr(0, before.size() - rest.size()))), characters);
  }
  return characters;
}

std::string_view strip(std::string_view text, sides where,
                       std::optional<std::string_view> characters) {
  std::set<char32_t> chosen;
  for (auto rest = characters.value_or(""); !rest.empty();) {
    chosen.insert(take_character(rest));
  }
  const auto goes = [&](char32_t each) {
    return characters ? chosen.contains(each) : is_space(each);
  };
  if (where != sides::right) {
    text = skip_while(text, goes);
  }
  while (where != sides::left && !text.empty()) {
    const auto kept = text.size() - last_character_size(text);
    if (auto last = text.substr(kept); !goes(take_character(last))) {
      break;
    }
    text = text.substr(0, kept);
  }
  return text;
}

value::list split(const traced_text& text, std::optional<std::string_view> separator,
                  std::int64_t most) {
  most = most < 0 ? -1 : most;
  if (!separator) {
    return split_at_spaces(text, most);
  }
  if (separator->empty()) {
    throw fault("a string cannot be split at an empty separator");
  }
  value::list parts;
  for (auto rest = text.bytes();; --most) {
    const auto end = most == 0 ? npos : find_part(rest, *separator);
    push(value(text.slice(rest.substr(0, end))), parts);
    if (end == npos) {
      return parts;
    }
    rest.remove_prefix(end + separator->size());
  }
}

traced_text replace(const traced_text& text, std::string_view old_part, const traced_text& new_part,
                    std::int64_t most) {
  if (old_part.empty()) {
    throw fault("replacing an empty string is not supported");
  }
  traced_text result;
  auto rest = text.bytes();
  for (std::int64_t done = 0; done != most; ++done) {
    const auto start = find_part(rest, old_part);
    if (start == npos) {
      break;
    }
    result.append(text, rest.substr(0, start));
    result.append(new_part);
    rest.remove_prefix(start + old_part.size());
  }
  result.append(text, rest);
  return result;
}

traced_text change_case(const traced_text& text, letter_case wanted) {
  traced_text result;
  bool raises = wanted != letter_case::lower;
  text.for_each_run(text.bytes(), [&](std::string_view run, origin source) {
    std::string changed;
    while (!run.empty()) {
      const auto character = static_cast<utf8proc_int32_t>(take_character(run));
      const auto upper = utf8proc_toupper(character);
      const auto lower = utf8proc_tolower(character);
      append_character(raises ? upper : lower, changed);
      raises = wanted == letter_case::upper || (wanted == letter_case::title && upper == lower);
    }
    result.append(changed, source);
  });
  return result;
}

}  // namespace troupe::jinja
