#include "troupe/actors/tokenizer/schema/regex_syntax.hpp"

#include <cctype>
#include <charconv>
#include <optional>

#include <fmt/core.h>

#include "troupe/config/support/utf8.hpp"

namespace troupe::schema {
namespace {

constexpr std::int32_t max_group_depth = 200;

using node_kind = enum regex_node::kind;

const character_set& line_breaks() {
  static const character_set breaks{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
  return breaks;
}

/// For `\d`, `\w` and `\s`, and their opposites in capitals.
std::optional<character_set> shorthand(char letter) {
  character_set named;
  switch (std::tolower(static_cast<unsigned char>(letter))) {
    case 'd':
      named = {{'0', '9'}};
      break;
    case 'w':
      named = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
      break;
    case 's':
      named = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
               {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
               {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
      break;
    default:
      return std::nullopt;
  }
  return letter < 'a' ? named.complement() : named;
}

class regex_parser {
public:
  explicit regex_parser(std::string_view pattern) : size_(pattern.size()), rest_(pattern) {}

  regex_node parse() {
    auto whole = choice(0);
    if (!rest_.empty()) {
      refuse("a ) that closes nothing");
    }
    return whole;
  }

private:
  [[noreturn]] void refuse(std::string_view what) const {
    throw regex_fault(fmt::format("has {} at byte {}", what, size_ - rest_.size()));
  }

  bool take(std::string_view text) {
    const bool is_next = rest_.starts_with(text);
    rest_.remove_prefix(is_next ? text.size() : 0);
    return is_next;
  }

  /// Reads up to `most_digits`.
  std::optional<std::uint32_t> number(int base, std::size_t most_digits = 9) {
    const auto digits = rest_.substr(0, most_digits);
    std::uint32_t value = 0;
    const auto [end, failed] = std::from_chars(digits.begin(), digits.end(), value, base);
    rest_.remove_prefix(end - digits.begin());
    return failed == std::errc() ? std::optional(value) : std::nullopt;
  }

  regex_node choice(std::int32_t depth) {
    if (depth > max_group_depth) {
      refuse(fmt::format("groups that are nested more than {} deep", max_group_depth));
    }
    regex_node options{.kind = node_kind::choice};
    do {
      auto& row = options.parts.emplace_back().parts;
      while (!rest_.empty() && !rest_.starts_with('|') && !rest_.starts_with(')')) {
        row.push_back(atom(depth));
        if (const auto repeats = quantifier()) {
          take("?");  // Laziness does not change what matches.
          regex_node repeated{.kind = node_kind::repeat, .repeats = *repeats};
          repeated.parts.push_back(std::move(row.back()));
          row.back() = std::move(repeated);
        }
      }
    } while (take("|"));
    return options;
  }

  /// A brace that starts no count is an ordinary character.
  std::optional<count_range> quantifier() {
    if (take("*")) {
      return count_range{};
    }
    if (take("+")) {
      return count_range{.least = 1};
    }
    if (take("?")) {
      return count_range{.most = 1};
    }
    const auto before = rest_;
    if (take("{")) {
      const auto least = number(10);
      const auto most = take(",") ? number(10) : least;
      if ((least || most) && take("}")) {
        const count_range repeats{least.value_or(0), most.value_or(unbounded)};
        if (repeats.least > repeats.most) {
          refuse("a count whose limits are out of order");
        }
        return repeats;
      }
    }
    rest_ = before;
    return std::nullopt;
  }

  regex_node atom(std::int32_t depth) {
    if (quantifier()) {
      refuse("a count with nothing to repeat");
    }
    if (take("^") || take("\\A")) {
      return {node_kind::start};
    }
    if (take("$") || take("\\Z") || take("\\z")) {
      return {node_kind::end};
    }
    if (take("(")) {
      return group(depth + 1);
    }
    return {node_kind::character, take(".")   ? line_breaks().complement()
                                  : take("[") ? bracketed()
                                              : single()};
  }

  regex_node group(std::int32_t depth) {
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) {
      refuse("a lookaround, which is not supported,");
    }
    if (take("?<") || take("?P<")) {
      rest_.remove_prefix(rest_.find('>') + 1);
    } else if (!take("?:") && rest_.starts_with('?')) {
      refuse("a flag, which is not supported,");
    }
    auto inner = choice(depth);
    if (!take(")")) {
      refuse("a ( that is not closed");
    }
    return inner;
  }

  character_set bracketed() {
    const bool is_negated = take("^");
    character_set members;
    while (!take("]")) {
      if (rest_.empty()) {
        refuse("a [ that is not closed");
      }
      const auto first = single();
      members += first;
      if (is_one(first) && rest_.size() > 1 && !rest_.starts_with("-]") && take("-")) {
        const auto last = single();
        const character_set::range span(first.ranges()[0].first, last.ranges()[0].first);
        if (is_one(last) && span.first > span.second) {
          refuse("a range whose ends are out of order");
        }
        members += is_one(last) ? character_set{span} : character_set::of('-') += last;
      }
    }
    return is_negated ? members.complement() : members;
  }

  static bool is_one(const character_set& set) {
    return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].second;
  }

  /// A character or an escape.
  character_set single() {
    if (!take("\\")) {
      return character_set::of(take_character(rest_));
    }
    if (rest_.empty()) {
      refuse("a backslash with nothing after it");
    }
    if (const auto named = shorthand(rest_.front())) {
      rest_.remove_prefix(1);
      return *named;
    }
    return character_set::of(escaped());
  }

  char32_t escaped() {
    constexpr std::string_view letters = "0tnvfr";
    constexpr std::u32string_view controls(U"\0\t\n\v\f\r", letters.size());
    const char32_t first = take_character(rest_);
    if (first >= 0x80 || std::isalnum(static_cast<int>(first)) == 0) {
      return first;
    }
    if (const auto index = letters.find(static_cast<char>(first)); index != letters.npos) {
      return controls[index];
    }
    if (first != 'x' && first != 'u' && first != 'U') {
      refuse(fmt::format("\\{}, which is not supported,", static_cast<char>(first)));
    }
    const bool has_braces = take("{");
    const auto code = number(16, has_braces || first == 'U' ? 8 : first == 'u' ? 4 : 2);
    if (!code || *code > character_set::last_character || (has_braces && !take("}"))) {
      refuse("an escape that names no character");
    }
    return *code;
  }

  std::size_t size_;
  std::string_view rest_;
};

}  // namespace

regex_node parse_regex(std::string_view pattern) {
  return regex_parser(pattern).parse();
}

}  // namespace troupe::schema
