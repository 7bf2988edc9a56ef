// The rules of JSON itself, which all schemas of a grammar share.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "troupe/actors/tokenizer/schema/conjunction.hpp"
#include "troupe/actors/tokenizer/schema/text_rules.hpp"

namespace troupe::schema {

/// A flag is an id past the vocabulary. A string admits one to show which limit its length has, and
/// the caller does the counting. Lower or further limits are left to xgrammar, which is slow at it.
inline constexpr token_id length_flags = 256;
inline constexpr std::int64_t least_flagged = 8;

/// White space and digits are bounded, since a model that is kept from what it wanted to write may
/// go on with either for ever.
class json_syntax_rules {
public:
  /// `rules` outlives this.
  json_syntax_rules(rule_set& rules, token_id first_flag);

  /// The limit that each flag stands for.
  const std::vector<std::int64_t>& flagged_limits() const { return flagged_limits_; }

  rule any_value() const { return any_value_; }
  rule any_object() const { return any_object_; }

  phrase opening(std::string_view bracket) const { return literal(bracket) + space_; }
  phrase closing(std::string_view bracket) const { return space_ + literal(bracket); }
  phrase comma() const { return literal(",") + space_; }
  static phrase colon() { return phrase(R"(":" " "?)"); }

  /// Throws `regex_fault` for a least length that is too great.
  rule string(count_range length);
  rule string_other_than(std::span<const std::string_view> names);

  /// Within 64 bits.
  rule integer(const number_range& range);
  /// With a bound it has no exponent, and at most six decimals.
  rule number(const number_range& range);

private:
  /// Lets `rest` be any character of a string, and then itself.
  void allow_any_characters(rule rest);
  rule flagged_string(count_range length, token_id flag);
  rule digits(const std::string& pattern, std::int64_t most);

  rule_set& rules_;
  token_id first_flag_;
  std::vector<std::int64_t> flagged_limits_;
  std::map<std::pair<std::int64_t, std::int64_t>, rule> flagged_strings_;
  rule space_;
  rule unicode_escape_;
  rule string_rest_;  ///< With the closing quote.
  rule string_body_;  ///< Without it.
  rule any_value_;
  rule any_object_;
  std::map<std::string, rule> by_pattern_;
};

/// The least and the greatest integer of 64 bits in a range. The first is greater if it has none.
std::pair<long double, long double> integers_in(const number_range& range);

}  // namespace troupe::schema
