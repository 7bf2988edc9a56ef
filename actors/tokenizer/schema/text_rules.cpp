#include "troupe/actors/tokenizer/schema/text_rules.hpp"

#include <map>
#include <utility>

#include <fmt/core.h>

namespace troupe::schema {
namespace {

/// Rules that may be spent on counting the characters of one string. Each takes 50 µs to compile.
constexpr std::int64_t max_counting_rules = 8192;

phrase one_of(const character_set& characters) {
  std::string ebnf = "[";
  for (const auto& [first, last] : characters.ranges()) {
    ebnf += fmt::format("\\U{:08x}-\\U{:08x}", std::uint32_t{first}, std::uint32_t{last});
  }
  return phrase(ebnf + ']');
}

void check_countable(std::int64_t count, std::int64_t most) {
  if (count > most) {
    throw regex_fault(
        fmt::format("asks for more than the {} characters that can be counted", most));
  }
}

}  // namespace

void allow_characters(rule_set& rules, rule from, const character_set& characters, spelling style,
                      const phrase& next) {
  character_set unwritten{{0xD800, 0xDFFF}};  // UTF-8 has no surrogates.
  if (style == spelling::one_line) {
    unwritten += character_set::of('\n');
  } else if (style == spelling::json) {
    unwritten += {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
    constexpr std::string_view escaped = "\"\\/\b\f\n\r\t";
    constexpr std::string_view escapes = "\"\\/bfnrt";
    character_set letters;
    for (std::size_t index = 0; index < escaped.size(); ++index) {
      if (characters.contains(escaped[index])) {
        letters += character_set::of(escapes[index]);
      }
    }
    if (!letters.empty()) {
      rules.allow(from, literal("\\") + one_of(letters) + next);
    }
  }
  if (const auto written = characters.without(unwritten); !written.empty()) {
    rules.allow(from, one_of(written) + next);
  }
}

rule add_pattern(rule_set& rules, const automaton& pattern, count_range length, spelling style,
                 const phrase& ending) {
  // A state is repeated for each count of characters, up to the last that makes a difference.
  const auto countable = std::max<std::int64_t>(max_counting_rules / (pattern.size() + 1), 256);
  check_countable(length.least, countable);
  const bool has_most = length.most != unbounded;
  const auto last_count =
      has_most ? std::min(length.most, countable) : std::max<std::int64_t>(length.least, 1);

  using place = std::pair<automaton::state, std::int64_t>;
  std::map<place, rule> named;
  std::vector<place> unwritten;
  const auto rule_at = [&](place at) {
    const auto [entry, is_new] = named.try_emplace(at);
    if (!length.is_any() && std::ssize(named) > 2 * max_counting_rules) {
      throw regex_fault("takes too many rules beside this pattern");
    }
    if (is_new) {
      entry->second = rules.add();
      unwritten.push_back(at);
    }
    return entry->second;
  };
  const rule start = rule_at({pattern.start(), 0});
  while (!unwritten.empty()) {
    const auto [state, count] = unwritten.back();
    unwritten.pop_back();
    const rule from = named.at({state, count});
    const auto [transitions, may_end] = pattern.options_at(state, count == 0);
    if (may_end && count >= length.least) {
      rules.allow(from, ending);
    }
    if (has_most && count == last_count) {
      continue;
    }
    for (const auto& [on, to] : transitions) {
      allow_characters(rules, from, *on, style, rule_at({to, std::min(count + 1, last_count)}));
    }
  }
  return start;
}

rule add_characters(rule_set& rules, std::int64_t count, spelling style, rule rest,
                    const std::optional<phrase>& way_out) {
  check_countable(count, max_counting_rules);
  for (; count > 0; --count) {
    const rule earlier = way_out ? rules.add({*way_out}) : rules.add();
    allow_characters(rules, earlier, character_set::all(), style, std::exchange(rest, earlier));
  }
  return rest;
}

rule add_characters_without(rule_set& rules, std::string_view tag) {
  std::vector<rule> after(tag.size());  // By how much of the tag the text ends in.
  std::ranges::generate(after, [&] { return rules.add({literal("")}); });
  const auto restart = character_set::of(tag.front());
  for (std::size_t matched = 0; matched < tag.size(); ++matched) {
    const auto next = character_set::of(tag[matched]);
    allow_characters(rules, after[matched], character_set::all().without(restart).without(next),
                     spelling::plain, after[0]);
    allow_characters(rules, after[matched], restart, spelling::plain, after[1]);
    if (matched > 0 && matched + 1 < tag.size()) {
      allow_characters(rules, after[matched], next, spelling::plain, after[matched + 1]);
    }
  }
  return after[0];
}

rule with_at_most(rule_set& rules, std::int64_t most, rule body) {
  if (most == unbounded) {
    return body;
  }
  const rule bounded = rules.add({body});
  rules.set_option(bounded, fmt::format("max_chars={}", most));
  return bounded;
}

}  // namespace troupe::schema
