#include "troupe/actors/tokenizer/schema/schema_document.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <deque>
#include <set>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/schema/formats.hpp"
#include "troupe/config/support/json.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::schema {
namespace {

using jinja::kind;

/// Enough to tell apart objects by a member, or by a member's member.
constexpr std::int32_t discriminator_depth = 2;

/// One step of a JSON pointer in a URI's fragment.
std::string unescape(std::string_view step) {
  std::string key;
  for (std::size_t at = 0; at < step.size(); ++at) {
    unsigned char byte = step[at];
    if (const auto digits = step.substr(at + 1, 2);
        byte == '%' && std::from_chars(digits.begin(), digits.end(), byte, 16).ec == std::errc()) {
      at += 2;
    } else if (byte == '~' && at + 1 < step.size()) {
      byte = step[++at] == '1' ? '/' : '~';
    }
    key += static_cast<char>(byte);
  }
  return key;
}

value step_into(const value& owner, const std::string& key) {
  if (owner.is(kind::list)) {
    std::size_t index = owner.as_list().size();
    std::from_chars(key.data(), key.data() + key.size(), index);
    return index < owner.as_list().size() ? owner.as_list()[index] : value();
  }
  return owner.is(kind::dict) ? owner.find(key) : value();
}

std::int64_t character_count(std::string_view text) {
  std::int64_t count = 0;
  for (; !text.empty(); ++count) {
    take_character(text);
  }
  return count;
}

}  // namespace

/// One way through the choices, as far as it has been followed.
struct schema_document::branch {
  conjunction plain;
  std::deque<value> unread;  ///< Schemas that it must fit as well.
  /// Lists of schemas, with their keyword. It must fit one of each list.
  std::deque<std::pair<std::string_view, value>> choices;
  /// Schemas that it must not fit, with their keyword.
  std::vector<std::pair<std::string_view, value>> excluded;
  std::set<const void*> read;
  bool is_impossible = false;
};

schema_document::schema_document(value root, bool is_strict)
    : root_(std::move(root)), is_strict_(is_strict) {
  find_bases(root_, {});
}

void schema_document::find_bases(const value& part, value base) {
  if (part.is(kind::list)) {
    for (const auto& item : part.as_list()) {
      find_bases(item, base);
    }
  } else if (part.is(kind::dict)) {
    if (const auto id = part.find("$id"); id.is(kind::text) && !id.as_bytes().starts_with('#')) {
      base = part;
    }
    if (base.is_defined() && part.find("$ref").is_defined()) {
      nested_bases_.emplace(&part.as_dict(), base);
    }
    for (const auto& [key, member] : part.as_dict()) {
      find_bases(member, base);
    }
  }
}

void schema_document::cannot_enforce(std::string_view keyword, std::string_view reason) const {
  if (is_strict_) {
    throw unenforceable(fmt::format("{} {}", keyword, reason));
  }
}

void schema_document::check_is_schema(const value& given) const {
  if (!given.is(kind::dict) && !given.is(kind::boolean)) {
    cannot_enforce("a schema", fmt::format("must be an object, not {}", given.description()));
  }
}

std::vector<conjunction> schema_document::alternatives(const conjunction& wanted) {
  std::vector<conjunction> found;
  for (auto& way : expand({.unread = {wanted.schemas.begin(), wanted.schemas.end()}}, is_strict_)) {
    for (const auto& [keyword, other] : way.excluded) {
      if (!is_surely_empty({.plain = way.plain, .unread = {other}}, discriminator_depth)) {
        cannot_enforce(keyword, keyword == "not"
                                    ? "is not supported"
                                    : "is supported only where types or constants tell its "
                                      "alternatives apart; anyOf always is");
      }
    }
    found.push_back(std::move(way.plain));
  }
  return found;
}

std::vector<schema_document::branch> schema_document::expand(branch start, bool is_exact) {
  std::vector<branch> finished;
  std::size_t opened = 0;
  for (std::deque<branch> open{std::move(start)}; !open.empty(); open.pop_front()) {
    branch& way = open.front();
    for (; !way.unread.empty(); way.unread.pop_front()) {
      absorb(way, way.unread.front(), is_exact);
    }
    if (way.is_impossible || way.plain.types().empty()) {
      continue;
    }
    if (way.choices.empty()) {
      finished.push_back(std::move(way));
      continue;
    }
    const auto [keyword, options] = way.choices.front();
    way.choices.pop_front();
    if (opened + options.as_list().size() > max_alternatives) {
      cannot_enforce(keyword, fmt::format("leads to more than {} alternatives", max_alternatives));
      open.push_back(way);
      continue;
    }
    opened += options.as_list().size();
    for (const auto& option : options.as_list()) {
      branch& chosen = open.emplace_back(way);
      chosen.unread.push_back(option);
      for (const auto& other : options.as_list()) {
        if (is_exact && keyword == "oneOf" && &other != &option) {
          chosen.excluded.emplace_back(keyword, other);
        }
      }
    }
  }
  return finished;
}

void schema_document::absorb(branch& into, const value& schema, bool is_exact) {
  into.is_impossible = into.is_impossible || is_false(schema);
  check_is_schema(schema);
  if (!schema.is(kind::dict) || !into.read.insert(&schema.as_dict()).second) {
    return;
  }
  if (is_exact) {
    check_keywords(schema);
    if (const auto negated = schema.find("not"); negated.is_defined()) {
      into.excluded.emplace_back("not", negated);
    }
  }
  if (constrains_by_itself(schema)) {
    into.plain.schemas.push_back(schema);
  }
  if (const auto reference = schema.find("$ref"); reference.is_defined()) {
    into.unread.push_back(follow(reference, schema));
  }
  if (const auto parts = schema.find("allOf"); parts.is(kind::list)) {
    into.unread.insert(into.unread.end(), parts.as_list().begin(), parts.as_list().end());
  }
  for (const std::string_view keyword : {"anyOf", "oneOf"}) {
    if (const auto options = schema.find(keyword); options.is(kind::list)) {
      into.choices.emplace_back(keyword, options);
    }
  }
}

void schema_document::check_keywords(const value& schema) const {
  for (const auto* keyword :
       {"if", "contains", "dependencies", "dependentRequired", "dependentSchemas",
        "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}) {
    if (schema.find(keyword).is_defined()) {
      cannot_enforce(keyword, "is not supported");
    }
  }
  const auto type = schema.find("type");
  for (const auto& name : type.is(kind::list) ? type.as_list() : value::list{type}) {
    if (name.is_defined() && type_set::named(name.is(kind::text) ? name.as_bytes() : "").empty()) {
      cannot_enforce("type", "must name null, boolean, integer, number, string, array or object");
    }
  }
}

/// One that cannot be followed stands for any value.
value schema_document::follow(const value& reference, const value& holder) const {
  const auto nested = nested_bases_.find(&holder.as_dict());
  const value& base = nested == nested_bases_.end() ? root_ : nested->second;
  const std::string_view given = reference.is(kind::text) ? reference.as_bytes() : "?";
  auto pointer = given;
  if (const auto id = base.is(kind::dict) ? base.find("$id") : value();
      id.is(kind::text) && !id.as_bytes().ends_with('#') && pointer.starts_with(id.as_bytes())) {
    pointer.remove_prefix(id.as_bytes().size());
  }
  pointer.remove_prefix(pointer.starts_with('#') ? 1 : 0);
  auto target = given.starts_with('/') ? value() : base;
  while (pointer.starts_with('/')) {
    const auto step = pointer.substr(1, pointer.find('/', 1) - 1);
    target = step_into(target, unescape(step));
    pointer.remove_prefix(1 + step.size());
  }
  if (!pointer.empty() || !target.is_defined()) {
    cannot_enforce("$ref",
                   fmt::format("is {}, which is no place in this schema", json::excerpt(given)));
    return value::boolean(true);
  }
  if (target.is(kind::dict) && target.find("$ref") == reference) {
    throw unenforceable("$ref refers to itself");
  }
  return target;
}

bool schema_document::is_surely_empty(branch start, std::int32_t depth) {
  return std::ranges::all_of(expand(std::move(start), false), [&](const branch& way) {
    const conjunction& plain = way.plain;
    if (const auto constants = plain.constants()) {
      return std::ranges::none_of(*constants, [&](const value& constant) {
        return plain.types().has(type_of(constant)) || constant.is(kind::real);
      });
    }
    const auto is_missing = [&](std::string_view name) {
      const auto member = property(plain, name).schemas;
      return is_surely_empty({.unread = {member.begin(), member.end()}}, depth - 1);
    };
    return depth > 0 && plain.types() == type_set::of(json_type::object) &&
           std::ranges::any_of(plain.required_names(), is_missing);
  });
}

conjunction schema_document::property(const conjunction& object, std::string_view name) {
  if (!admits({object.all("propertyNames")}, value::text(name))) {
    return {{value::boolean(false)}};
  }
  conjunction wanted;
  for (const auto& schema : object.schemas) {
    const auto before = wanted.schemas.size();
    if (const auto declared = step_into(schema.find("properties"), std::string(name));
        declared.is_defined()) {
      wanted.schemas.push_back(declared);
    }
    if (const auto patterns = schema.find("patternProperties"); patterns.is(kind::dict)) {
      for (const auto& [key, matched] : patterns.as_dict()) {
        if (const auto* keys = pattern(key, "patternProperties"); keys && keys->matches(name)) {
          wanted.schemas.push_back(matched);
        }
      }
    }
    if (const auto other = schema.find("additionalProperties");
        other.is_defined() && wanted.schemas.size() == before) {
      wanted.schemas.push_back(other);
    }
  }
  return wanted;
}

const automaton* schema_document::pattern(const value& given, std::string_view keyword) {
  if (!given.is(kind::text)) {
    return nullptr;
  }
  const auto text =
      keyword == "format" ? format_pattern(given.as_bytes()) : std::string(given.as_bytes());
  try {
    return keyword == "format" && text.empty()
               ? nullptr
               : &patterns_.try_emplace(text, text, match_scope::anywhere).first->second;
  } catch (const regex_fault& fault) {
    cannot_enforce(keyword, fmt::format("{} {}", json::excerpt(text), fault.what()));
    return nullptr;
  }
}

bool schema_document::admits(const conjunction& wanted, const value& constant) {
  return std::ranges::any_of(alternatives(wanted), [&](const conjunction& plain) {
    return plain.lists(constant) && fits(plain, constant);
  });
}

bool schema_document::fits(const conjunction& plain, const value& constant) {
  if (!plain.types().has(type_of(constant))) {
    return false;
  }
  switch (type_of(constant)) {
    case json_type::integer:
    case json_type::fraction:
      return plain.bounds().contains(number_of(constant)) &&
             std::ranges::all_of(plain.all("multipleOf"), [&](const value& step) {
               return !step.is_number() || std::fmod(number_of(constant), step.as_real()) == 0;
             });
    case json_type::string:
      return plain.counts("minLength", "maxLength")
                 .contains(character_count(constant.as_bytes())) &&
             std::ranges::all_of(plain.all("pattern"), [&](const value& given) {
               const auto* wanted = pattern(given, "pattern");
               return wanted == nullptr || wanted->matches(constant.as_bytes());
             });
    case json_type::array: {
      const auto& items = constant.as_list();
      const bool is_set = std::ranges::any_of(plain.all("uniqueItems"), &value::is_true);
      return plain.counts("minItems", "maxItems").contains(std::ssize(items)) &&
             std::ranges::all_of(items, [&](const value& item) {
               return admits(plain.item(&item - items.data()), item) &&
                      (!is_set || std::ranges::count(items, item) == 1);
             });
    }
    case json_type::object:
      return plain.counts("minProperties", "maxProperties")
                 .contains(std::ssize(constant.as_dict())) &&
             std::ranges::all_of(plain.required_names(),
                                 [&](auto name) { return constant.find(name).is_defined(); }) &&
             std::ranges::all_of(constant.as_dict(), [&](const value::member& member) {
               return admits(property(plain, member.first.as_bytes()), member.second);
             });
    default:
      return true;
  }
}

}  // namespace troupe::schema
