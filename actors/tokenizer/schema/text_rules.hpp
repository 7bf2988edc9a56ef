// Rules for strings.
//
// Each is right-linear: a character, and then the rule for all that follows it. xgrammar then
// decides nearly every token ahead of time. With a repeated group it tries each token of the
// vocabulary at each step, which takes a thousand times as long.
#pragma once

#include <cstdint>
#include <optional>

#include "troupe/actors/tokenizer/schema/automaton.hpp"
#include "troupe/actors/tokenizer/schema/rule_set.hpp"

namespace troupe::schema {

enum class spelling : std::uint8_t {
  plain,
  one_line,  ///< Plain, but never a line break.
  json,      ///< Inside a JSON string, with its short escapes.
};

/// Lets `from` be one of `characters`, and then `next`.
void allow_characters(rule_set& rules, rule from, const character_set& characters, spelling style,
                      const phrase& next);

/// A text that `pattern` matches, with a `length` in characters, and then `ending`. A bound that
/// would take too many rules is lowered; throws `regex_fault` if that is not enough.
rule add_pattern(rule_set& rules, const automaton& pattern, count_range length, spelling style,
                 const phrase& ending);

/// `count` characters, and then `rest`. Throws `regex_fault` if that takes too many rules. A
/// `way_out` may stand in place of each character and all that follows it.
rule add_characters(rule_set& rules, std::int64_t count, spelling style, rule rest,
                    const std::optional<phrase>& way_out = std::nullopt);

/// Any characters in which `tag` does not occur. The tag is ASCII, and has its first character only
/// once. Slower than `text_without`, which also admits bytes that are not UTF-8.
rule add_characters_without(rule_set& rules, std::string_view tag);

/// `body`, which can end after any character, with at most `most` characters as they are written.
rule with_at_most(rule_set& rules, std::int64_t most, rule body);

}  // namespace troupe::schema
