#include "troupe/actors/tokenizer/schema/json_syntax_rules.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/core.h>
#include <json_schema_converter.h>

#include "troupe/config/support/utf8.hpp"

namespace troupe::schema {
namespace {

constexpr std::string_view after_string = R"([ \n\t]* [,}\]:])";
constexpr std::string_view any_integer = R"(0|-?[1-9]\d{0,18})";
constexpr std::string_view any_decimal = R"(-?(0|[1-9]\d{0,18})(\.\d{1,20})?)";
constexpr std::string_view any_exponent = R"(([eE][+-]?\d{1,2})?)";
/// Characters of a number that has a bound on one side alone.
constexpr std::int64_t most_open_digits = 24;

}  // namespace

json_syntax_rules::json_syntax_rules(rule_set& rules, token_id first_flag)
    : rules_(rules),
      first_flag_(first_flag),
      space_(rules.add({{}, literal(" "), phrase(R"("\n" [ \t]{0,20})")})),
      unicode_escape_(rules.add(
          {phrase(R"(([0-9a-cA-CefEF] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F] [0-9a-fA-F])"),
           // Half of a character is no text, so surrogates come in pairs.
           phrase(R"([dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] )"
                  R"("\\u" [dD] [c-fC-F] [0-9a-fA-F] [0-9a-fA-F])")})),
      string_rest_(rules.add({literal("\"")})),
      string_body_(rules.add({phrase()})),
      any_value_(rules.add({literal("true"), literal("false"), literal("null")})),
      any_object_(rules.add({opening("{") + literal("}")})) {
  allow_any_characters(string_rest_);
  rules.set_lookahead(string_rest_, std::string(after_string));
  allow_any_characters(string_body_);
  rules.set_lookahead(string_body_, R"("\"" )" + std::string(after_string));

  const rule any_string = string({});
  const rule members = rules.add();
  rules.allow(members,
              any_string + colon() + any_value_ + rules.add({closing("}"), comma() + members}));
  rules.allow(any_object_, opening("{") + members);
  const rule items = rules.add();
  rules.allow(items, any_value_ + rules.add({closing("]"), comma() + items}));
  for (const phrase& other : {phrase(any_string), phrase(number({})), phrase(any_object_),
                              opening("[") + literal("]"), opening("[") + items}) {
    rules.allow(any_value_, other);
  }
}

void json_syntax_rules::allow_any_characters(rule rest) {
  allow_characters(rules_, rest, character_set::all(), spelling::json, rest);
  rules_.allow(rest, literal("\\u") + unicode_escape_ + rest);
}

rule json_syntax_rules::string(count_range length) {
  const auto quote = literal("\"");
  if (length.least > length.most) {
    return rules_.add();
  }
  if (length.most == unbounded) {
    return rules_.add({quote + add_characters(rules_, length.least, spelling::json, string_rest_)});
  }
  const auto flag = std::ranges::find(flagged_limits_, length.most) - flagged_limits_.begin();
  if (length.most < least_flagged || flag == length_flags - 1) {
    const rule body = add_characters(rules_, length.least, spelling::json, string_body_);
    return rules_.add({quote + with_at_most(rules_, length.most, body) + quote});
  }
  if (flag == std::ssize(flagged_limits_)) {
    flagged_limits_.push_back(length.most);
  }
  const std::pair key(length.least, length.most);
  if (!flagged_strings_.contains(key)) {
    flagged_strings_[key] = flagged_string(length, first_flag_ + static_cast<token_id>(flag));
  }
  return flagged_strings_.at(key);
}

rule json_syntax_rules::flagged_string(count_range length, token_id flag) {
  const auto flagged = token(flag) + string_rest_;  // The flag is never drawn.
  const rule rest = rules_.add({literal("\""), flagged});
  allow_any_characters(rest);
  rules_.set_lookahead(rest, std::string(after_string));
  const rule first = add_characters(rules_, length.least, spelling::json, rest, flagged);
  return rules_.add({literal("\"") + first});
}

rule json_syntax_rules::string_other_than(std::span<const std::string_view> names) {
  // A tree of the names' characters. A string is free once it has left the tree.
  struct node {
    rule rest;
    std::map<char32_t, std::size_t> children;
    bool is_name = false;
  };
  std::vector<node> tree{{rules_.add()}};
  for (auto name : names) {
    std::size_t at = 0;
    while (!name.empty()) {
      at = tree[at].children.try_emplace(take_character(name), tree.size()).first->second;
      if (at == tree.size()) {
        tree.push_back({rules_.add()});
      }
    }
    tree[at].is_name = true;
  }
  for (const auto& [rest, children, is_name] : tree) {
    character_set taken;
    for (const auto& [character, child] : children) {
      taken += character_set::of(character);
      allow_characters(rules_, rest, character_set::of(character), spelling::json,
                       tree[child].rest);
    }
    allow_characters(rules_, rest, taken.complement(), spelling::json, string_rest_);
    if (!is_name) {
      rules_.allow(rest, literal("\""));
    }
  }
  return rules_.add({literal("\"") + tree.front().rest});
}

rule json_syntax_rules::integer(const number_range& range) {
  if (!range.lower && !range.upper) {
    return digits(std::string(any_integer), unbounded);
  }
  const auto [least, most] = integers_in(range);
  return least > most ? rules_.add()
                      : digits(xgrammar::GenerateRangeRegex(static_cast<std::int64_t>(least),
                                                            static_cast<std::int64_t>(most)),
                               unbounded);
}

rule json_syntax_rules::number(const number_range& range) {
  // Bounds beyond what can be written in `most_open_digits` are none.
  const auto limit_of = [](const std::optional<number_bound>& bound, int direction) {
    if (!bound || direction * bound->limit <= -1e25L) {
      return std::optional<double>();
    }
    const auto rounded = static_cast<double>(bound->limit);
    const bool is_looser = direction * (rounded - bound->limit) < 0;
    return std::optional(is_looser ? std::nextafter(rounded, direction * HUGE_VAL) : rounded);
  };
  const auto lower = limit_of(range.lower, 1);
  const auto upper = limit_of(range.upper, -1);
  if (!lower && !upper) {
    return digits(fmt::format("{}{}", any_decimal, range.lower || range.upper ? "" : any_exponent),
                  unbounded);
  }
  if (lower && upper && *lower >= *upper && !range.contains(*lower)) {
    return rules_.add();
  }
  const auto pattern = xgrammar::GenerateFloatRangeRegex(
      lower, upper, lower && range.lower->is_exclusive, upper && range.upper->is_exclusive);
  // That is how xgrammar says that no number with six decimals lies in the range.
  return automaton(pattern, match_scope::whole).matches("")
             ? rules_.add()
             : digits(pattern, lower && upper ? unbounded : most_open_digits);
}

rule json_syntax_rules::digits(const std::string& pattern, std::int64_t most) {
  const auto [entry, is_new] = by_pattern_.try_emplace(pattern);
  if (is_new) {
    entry->second = add_pattern(rules_, automaton(pattern, match_scope::whole), {.most = most},
                                spelling::plain, {});
  }
  return entry->second;
}

std::pair<long double, long double> integers_in(const number_range& range) {
  constexpr long double greatest = std::numeric_limits<std::int64_t>::max();
  const auto& [lower, upper] = range;
  return {!lower ? -greatest
                 : std::max(-greatest, lower->is_exclusive ? std::floor(lower->limit) + 1
                                                           : std::ceil(lower->limit)),
          !upper ? greatest
                 : std::min(greatest, upper->is_exclusive ? std::ceil(upper->limit) - 1
                                                          : std::floor(upper->limit))};
}

}  // namespace troupe::schema
