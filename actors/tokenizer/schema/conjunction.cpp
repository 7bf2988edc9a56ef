#include "troupe/actors/tokenizer/schema/conjunction.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

namespace troupe::schema {
namespace {

using jinja::kind;

/// The keywords that say something of one type of value alone.
const std::map<std::string_view, std::string_view>& typed_keywords() {
  static const std::map<std::string_view, std::string_view> types{
      {"minimum", "number"},
      {"maximum", "number"},
      {"exclusiveMinimum", "number"},
      {"exclusiveMaximum", "number"},
      {"multipleOf", "number"},
      {"minLength", "string"},
      {"maxLength", "string"},
      {"pattern", "string"},
      {"format", "string"},
      {"items", "array"},
      {"prefixItems", "array"},
      {"minItems", "array"},
      {"maxItems", "array"},
      {"uniqueItems", "array"},
      {"properties", "object"},
      {"required", "object"},
      {"additionalProperties", "object"},
      {"patternProperties", "object"},
      {"propertyNames", "object"},
      {"minProperties", "object"},
      {"maxProperties", "object"}};
  return types;
}

bool is_number(const value& given) {
  return given.is_number() && !given.is(kind::boolean);
}

/// Python takes true for 1, and JSON does not.
bool is_same_json(const value& left, const value& right) {
  if (left.is(kind::list) && right.is(kind::list)) {
    return std::ranges::equal(left.as_list(), right.as_list(), is_same_json);
  }
  if (left.is(kind::dict) && right.is(kind::dict)) {
    return left.as_dict().size() == right.as_dict().size() &&
           std::ranges::all_of(left.as_dict(), [&](const value::member& member) {
             return is_same_json(member.second, right.find(member.first.as_bytes()));
           });
  }
  return left == right && left.is(kind::boolean) == right.is(kind::boolean);
}

/// `direction` is 1 for a lower bound, and -1 for an upper one.
void tighten(std::optional<number_bound>& bound, const value& limit, bool is_exclusive,
             int direction) {
  if (!is_number(limit)) {
    return;
  }
  const auto gain = bound ? direction * (number_of(limit) - bound->limit) : 1;
  if (gain > 0 || (gain == 0 && is_exclusive)) {
    bound = {number_of(limit), is_exclusive};
  }
}

/// The schemas of the first items, and that of the others. Before 2020 the first were in `items`.
std::pair<value, value> tuple_and_rest(const value& schema) {
  const auto items = schema.find("items");
  return items.is(kind::list) ? std::pair(items, schema.find("additionalItems"))
                              : std::pair(schema.find("prefixItems"), items);
}

}  // namespace

type_set type_set::named(std::string_view name) {
  constexpr std::array<std::string_view, size> names{"null",   "boolean", "integer", "number",
                                                     "string", "array",   "object"};
  const auto index = std::ranges::find(names, name) - names.begin();
  return (type_set(1U << index) & all()) | (name == "number" ? of(json_type::integer) : type_set());
}

json_type type_of(const value& constant) {
  switch (constant.kind()) {
    case kind::boolean:
      return json_type::boolean;
    case kind::integer:
    case kind::large_integer:
      return json_type::integer;
    case kind::real:
      return json_type::fraction;
    case kind::text:
      return json_type::string;
    case kind::list:
      return json_type::array;
    case kind::dict:
      return json_type::object;
    default:
      return json_type::null;
  }
}

long double number_of(const value& constant) {
  if (constant.is(kind::large_integer)) {
    return static_cast<std::uint64_t>(constant.number());
  }
  return constant.is(kind::integer) ? static_cast<long double>(constant.as_integer())
                                    : constant.as_real();
}

bool number_range::contains(long double number) const {
  return (!lower || (lower->is_exclusive ? number > lower->limit : number >= lower->limit)) &&
         (!upper || (upper->is_exclusive ? number < upper->limit : number <= upper->limit));
}

std::vector<const void*> conjunction::identity() const {
  std::vector<const void*> addresses;
  for (const auto& schema : schemas) {
    if (schema.is(kind::dict) || is_false(schema)) {
      addresses.push_back(is_false(schema) ? nullptr : &schema.as_dict());
    }
  }
  return addresses;
}

value::list conjunction::all(std::string_view keyword) const {
  value::list found;
  for (const auto& schema : schemas) {
    if (auto given = schema.find(keyword); given.is_defined()) {
      found.push_back(std::move(given));
    }
  }
  return found;
}

type_set conjunction::types() const {
  auto common = type_set::all();
  for (const auto& given : all("type")) {
    type_set listed;
    for (const auto& name : given.is(kind::list) ? given.as_list() : value::list{given}) {
      listed = listed | type_set::named(name.is(kind::text) ? name.as_bytes() : "");
    }
    common = listed.empty() ? common : common & listed;
  }
  return common;
}

type_set conjunction::implied_types() const {
  type_set implied;
  for (const auto& [keyword, type] : typed_keywords()) {
    if (keyword != "format" && !all(keyword).empty()) {
      implied = implied | type_set::named(type);
    }
  }
  return implied;
}

std::optional<value::list> conjunction::constants() const {
  auto listed = all("const");
  if (listed.empty()) {
    const auto lists = all("enum");
    const auto first = std::ranges::find(lists, kind::list, &value::kind);
    if (first == lists.end()) {
      return std::nullopt;
    }
    listed = first->as_list();
  }
  if (all("const").size() + all("enum").size() > 1) {
    std::erase_if(listed, [&](const value& constant) { return !lists(constant); });
  }
  return listed;
}

bool conjunction::lists(const value& constant) const {
  const auto is_it = [&](const value& other) { return is_same_json(constant, other); };
  return std::ranges::all_of(all("const"), is_it) &&
         std::ranges::all_of(all("enum"), [&](const value& listed) {
           return !listed.is(kind::list) || std::ranges::any_of(listed.as_list(), is_it);
         });
}

number_range conjunction::bounds() const {
  number_range range;
  for (const auto& schema : schemas) {
    const auto read = [&](auto& bound, const char* keyword, const char* exclusive, int direction) {
      // In draft 4 the second keyword is a flag on the first.
      const auto other = schema.find(exclusive);
      tighten(bound, schema.find(keyword), other.is(kind::boolean) && other.is_true(), direction);
      tighten(bound, other, true, direction);
    };
    read(range.lower, "minimum", "exclusiveMinimum", 1);
    read(range.upper, "maximum", "exclusiveMaximum", -1);
  }
  return range;
}

count_range conjunction::counts(std::string_view least_keyword,
                                std::string_view most_keyword) const {
  const auto as_count = [](const value& given, std::int64_t fallback) {
    return is_number(given)
               ? static_cast<std::int64_t>(std::clamp<long double>(number_of(given), 0, unbounded))
               : fallback;
  };
  count_range range;
  for (const auto& schema : schemas) {
    range.least = std::max(range.least, as_count(schema.find(least_keyword), 0));
    range.most = std::min(range.most, as_count(schema.find(most_keyword), unbounded));
  }
  return range;
}

std::vector<std::string_view> conjunction::required_names() const {
  std::vector<std::string_view> names;
  for (const auto& listed : all("required")) {
    for (const auto& name : listed.is(kind::list) ? listed.as_list() : value::list()) {
      if (name.is(kind::text)) {
        names.push_back(name.as_bytes());
      }
    }
  }
  return names;
}

std::vector<std::string_view> conjunction::property_names() const {
  std::vector<std::string_view> names;
  for (const auto& properties : all("properties")) {
    if (properties.is(kind::dict)) {
      for (const auto& [name, schema] : properties.as_dict()) {
        names.push_back(name.as_bytes());
      }
    }
  }
  std::ranges::copy(required_names(), std::back_inserter(names));
  std::set<std::string_view> seen;
  std::erase_if(names, [&](std::string_view name) { return !seen.insert(name).second; });
  return names;
}

std::size_t conjunction::tuple_size() const {
  std::size_t size = 0;
  for (const auto& schema : schemas) {
    if (const auto tuple = tuple_and_rest(schema).first; tuple.is(kind::list)) {
      size = std::max(size, tuple.as_list().size());
    }
  }
  return size;
}

conjunction conjunction::item(std::size_t index) const {
  conjunction wanted;
  for (const auto& schema : schemas) {
    const auto [tuple, rest] = tuple_and_rest(schema);
    if (tuple.is(kind::list) && index < tuple.as_list().size()) {
      wanted.schemas.push_back(tuple.as_list()[index]);
    } else if (rest.is_defined()) {
      wanted.schemas.push_back(rest);
    }
  }
  return wanted;
}

bool constrains_by_itself(const value& schema) {
  return std::ranges::any_of(schema.as_dict(), [](const value::member& member) {
    const auto keyword = member.first.as_bytes();
    return keyword == "type" || keyword == "const" || keyword == "enum" ||
           typed_keywords().contains(keyword);
  });
}

bool is_false(const value& schema) {
  return schema.is(kind::boolean) && !schema.is_true();
}

}  // namespace troupe::schema
