#include "troupe/actors/tokenizer/schema/schema_rules.hpp"

#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/jinja/notation.hpp"

namespace troupe::schema {
namespace {

using jinja::kind;

/// Multiples are listed one by one.
constexpr std::int64_t max_multiples = 4096;

}  // namespace

rule schema_rules::json_value(const conjunction& wanted) {
  const rule written = value_rule(wanted);
  write_unwritten();
  return written;
}

rule schema_rules::object(const object_syntax& syntax) {
  const rule objects = rules_.add();
  for (const auto& plain : document_.alternatives(root())) {
    if (plain.constants()) {
      document_.cannot_enforce("const or enum", "is not supported for all of a tool's arguments");
    }
    if (plain.types().has(json_type::object)) {
      rules_.allow(objects, members(plain, syntax));
    }
  }
  write_unwritten();
  return objects;
}

rule schema_rules::bare_string(const conjunction& wanted, std::string_view end_tag) {
  const auto ending = literal(fmt::format("\n{}", end_tag));
  const rule strings = rules_.add();
  for (const auto& plain : document_.alternatives(wanted)) {
    if (const auto constants = plain.constants()) {
      for (const auto& constant : *constants) {
        if (constant.is(kind::text) && document_.fits(plain, constant) &&
            constant.as_bytes().find(end_tag) == std::string_view::npos) {
          rules_.allow(strings, literal(constant.as_bytes()) + ending);
        }
      }
    } else if (!plain.types().has(json_type::string)) {
      continue;
    } else if (const auto matching = patterned(plain, spelling::one_line, ending)) {
      rules_.allow(strings, *matching);
    } else {
      // Counted characters are never a line break, so the ending cannot start among them.
      const auto write = [&](count_range length) {
        // A stray byte is not counted here, but reaches the client as a character.
        const rule rest = length.most == unbounded ? rules_.add({text_without(end_tag)})
                                                   : add_characters_without(rules_, end_tag);
        const rule body = add_characters(rules_, length.least, spelling::one_line, rest);
        return length.least > length.most ? rules_.add() : with_at_most(rules_, length.most, body);
      };
      rules_.allow(strings, with_length(plain, write) + ending);
    }
  }
  return strings;
}

rule schema_rules::value_rule(const conjunction& wanted) {
  for (const auto& schema : wanted.schemas) {
    document_.check_is_schema(schema);
  }
  const auto [entry, is_new] = by_schemas_.try_emplace(wanted.identity());
  if (is_new) {
    entry->second = rules_.add();
    unwritten_.emplace_back(entry->second, wanted);
  }
  return entry->second;
}

void schema_rules::write_unwritten() {
  while (!unwritten_.empty()) {
    const auto [owner, wanted] = std::move(unwritten_.front());
    unwritten_.pop_front();
    for (const auto& plain : document_.alternatives(wanted)) {
      const auto [entry, is_new] = by_alternative_.try_emplace(plain.identity());
      if (is_new) {
        entry->second = rules_.add();
        write_alternative(entry->second, plain);
      }
      rules_.allow(owner, entry->second);
    }
  }
}

void schema_rules::write_alternative(rule owner, const conjunction& plain) {
  if (plain.schemas.empty()) {
    rules_.allow(owner, json_.any_value());
    return;
  }
  if (const auto constants = plain.constants()) {
    for (const auto& constant : *constants) {
      if (constant.is(kind::real) && std::abs(constant.as_real()) >= 0x1p63) {
        document_.cannot_enforce("const or enum", "has a number beyond 64 bits");
      }
      if (document_.fits(plain, constant)) {
        rules_.allow(owner, literal(jinja::to_json(constant).bytes()));
      }
    }
    return;
  }
  // A schema with `properties` and no `type` admits a number too, but nobody means that.
  const bool is_implied = plain.all("type").empty() && !plain.implied_types().empty();
  const auto types = is_implied ? plain.implied_types() : plain.types();
  if (types.has(json_type::null)) {
    rules_.allow(owner, literal("null"));
  }
  if (types.has(json_type::boolean)) {
    rules_.allow(owner, literal("true"));
    rules_.allow(owner, literal("false"));
  }
  if (types.has(json_type::integer)) {
    rules_.allow(owner, number(plain, !types.has(json_type::fraction)));
  }
  if (types.has(json_type::string)) {
    rules_.allow(owner, string(plain));
  }
  if (types.has(json_type::array)) {
    rules_.allow(owner, array(plain));
  }
  if (types.has(json_type::object)) {
    rules_.allow(owner, members(plain, json_object_syntax()));
  }
}

rule schema_rules::number(const conjunction& plain, bool is_integer) {
  const auto bounds = plain.bounds();
  std::int64_t step = 1;
  for (const auto& given : plain.all("multipleOf")) {
    const auto factor = given.is_number() ? given.as_real() : 0;
    if (factor >= 1 && factor == std::floor(factor) && factor * step < unbounded) {
      step = std::lcm(step, static_cast<std::int64_t>(factor));
      is_integer = true;
    } else {
      document_.cannot_enforce("multipleOf", "is supported only for whole numbers below 2^31");
    }
  }
  if (step > 1) {
    const auto [least, most] = integers_in(bounds);
    if ((most - least) / step < max_multiples) {
      const rule multiples = rules_.add();
      for (auto next = std::ceil(least / step) * step; next <= most; next += step) {
        rules_.allow(multiples, literal(std::to_string(static_cast<std::int64_t>(next))));
      }
      return multiples;
    }
    document_.cannot_enforce(
        "multipleOf",
        fmt::format("needs bounds with at most {} multiples between them", max_multiples));
  }
  const rule within = is_integer ? json_.integer(bounds) : json_.number(bounds);
  const auto& [lower, upper] = bounds;
  const bool holds_reals =
      !lower || !upper || lower->limit < upper->limit || bounds.contains(lower->limit);
  if (!is_integer && holds_reals && !rules_.is_productive(within)) {
    document_.cannot_enforce("minimum or maximum", "leaves no number with up to six decimals");
    return json_.number({});
  }
  return within;
}

rule schema_rules::string(const conjunction& plain) {
  const auto quote = literal("\"");
  const auto matching = patterned(plain, spelling::json, quote);
  return matching ? rules_.add({quote + *matching})
                  : with_length(plain, [&](count_range length) { return json_.string(length); });
}

std::optional<rule> schema_rules::patterned(const conjunction& plain, spelling style,
                                            const phrase& ending) {
  const automaton* chosen = nullptr;
  bool is_anchored = false;
  for (const std::string_view keyword : {"pattern", "format"}) {
    // Schema libraries spell a format out as a pattern beside it, which then stands for it.
    for (const auto& given : is_anchored ? value::list() : plain.all(keyword)) {
      const auto* wanted = document_.pattern(given, keyword);
      if (wanted != nullptr && chosen != nullptr && wanted != chosen) {
        document_.cannot_enforce(keyword, "is not supported beside another pattern or format");
      } else if (wanted != nullptr) {
        chosen = wanted;
        is_anchored = given.as_bytes().starts_with('^') && given.as_bytes().ends_with('$');
      }
    }
  }
  if (chosen == nullptr) {
    return std::nullopt;
  }
  return with_length(plain, [&](count_range length) {
    const auto write = [&] { return add_pattern(rules_, *chosen, length, style, ending); };
    if (style != spelling::json || !length.is_any()) {
      return write();
    }
    const auto [entry, is_new] = strings_by_pattern_.try_emplace(chosen);
    return is_new ? entry->second = write() : entry->second;
  });
}

rule schema_rules::with_length(const conjunction& plain,
                               const std::function<rule(count_range)>& write) {
  const auto length = plain.counts("minLength", "maxLength");
  try {
    return write(length);
  } catch (const regex_fault& fault) {
    document_.cannot_enforce("minLength or maxLength", fault.what());
    return write({});
  }
}

rule schema_rules::array(const conjunction& plain) {
  const auto count = plain.counts("minItems", "maxItems");
  if (count.most > 1 && std::ranges::any_of(plain.all("uniqueItems"), &value::is_true)) {
    document_.cannot_enforce("uniqueItems", "is not supported");
  }
  const rule whole = rules_.add();
  if (count.least == 0) {
    rules_.allow(whole, json_.opening("[") + literal("]"));
  }
  // The items with a schema of their own get a rule each, as does the first, which has no comma.
  const auto own = std::min(std::max<std::int64_t>(plain.tuple_size(), 1), count.most);
  rule rest = whole;
  for (std::int64_t index = 0; index < own; ++index) {
    const rule after = index + 1 >= count.least ? rules_.add({json_.closing("]")}) : rules_.add();
    const auto before = index == 0 ? json_.opening("[") : json_.comma();
    rules_.allow(std::exchange(rest, after), before + value_rule(plain.item(index)) + after);
  }
  if (count.most > own && count.most >= count.least) {
    auto others = json_.comma() + value_rule(plain.item(own));
    others.ebnf =
        fmt::format("({}){{{},{}}}", others.ebnf, std::max<std::int64_t>(count.least - own, 1),
                    count.most == unbounded ? "" : std::to_string(count.most - own));
    rules_.allow(rest, others + json_.closing("]"));
  }
  return whole;
}

}  // namespace troupe::schema
