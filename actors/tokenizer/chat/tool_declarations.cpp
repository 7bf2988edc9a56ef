#include "troupe/actors/tokenizer/chat/tool_declarations.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/support/json_syntax.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {
namespace {

using jinja::kind;
using jinja::value;

/// OpenAI allows 64.
constexpr std::size_t max_tool_name_bytes = 512;
/// Looking up the parameters' types may read this many values, and 16 more for each byte of tools.
constexpr std::int64_t base_schema_reads = std::int64_t{1} << 18U;

constexpr std::array<std::string_view, 7> json_types{"string", "null",  "boolean", "integer",
                                                     "number", "array", "object"};

/// A tool or its function without null members. Within a schema null is a value, and stays.
value without_nulls(const value& given, bool is_tool) {
  std::vector<value::member> members;
  for (const auto& [key, member] : given.as_dict()) {
    if (!member.is(kind::none)) {
      members.emplace_back(
          key, is_tool && member.is(kind::dict) ? without_nulls(member, false) : member);
    }
  }
  return value::dict(std::move(members));
}

value member_of(const value& owner, std::string_view key) {
  return owner.is(kind::dict) ? owner.find(key) : value();
}

/// One value, or a list's.
value::list each_of(const value& given) {
  return given.is(kind::list) ? given.as_list() : value::list(given.is_defined() ? 1 : 0, given);
}

std::string type_of(const value& constant) {
  return constant.is(kind::text)      ? "string"
         : constant.is(kind::none)    ? "null"
         : constant.is(kind::boolean) ? "boolean"
         : constant.is(kind::list)    ? "array"
         : constant.is(kind::dict)    ? "object"
                                      : "number";
}

/// What a pointer such as "#/$defs/Colour" names in `root`; undefined if nothing.
value follow_reference(value root, std::string_view pointer) {
  if (!pointer.starts_with('#')) {
    return {};
  }
  for (pointer.remove_prefix(1); pointer.starts_with('/');) {
    const auto key = pointer.substr(1, pointer.find('/', 1) - 1);
    root = member_of(root, key);
    pointer.remove_prefix(1 + key.size());
  }
  return root;
}

value with_whole_reals_as_integers(const value& given) {
  if (given.is(kind::list)) {
    auto items = given.as_list();
    std::ranges::transform(items, items.begin(), with_whole_reals_as_integers);
    return value(std::move(items));
  }
  if (given.is(kind::dict)) {
    auto members = given.as_dict();
    for (auto& [key, member] : members) {
      member = with_whole_reals_as_integers(member);
    }
    return value::dict(std::move(members));
  }
  const bool is_whole = given.is(kind::real) && std::abs(given.as_real()) < 0x1p53 &&
                        given.as_real() == std::trunc(given.as_real());
  return is_whole ? value::integer(static_cast<std::int64_t>(given.as_real())) : given;
}

/// Reads one tool's parameters. `reads_left` bounds the work, since references may form cycles and
/// be shared.
class schema_reader {
public:
  schema_reader(value root, std::int64_t& reads_left)
      : root_(std::move(root)), reads_left_(reads_left) {}

  /// A parameter that several alternatives declare has the types of all.
  std::vector<tool_parameter> parameters() {
    std::map<std::string, std::set<std::string>> types;
    std::map<std::string, std::string> defaults;
    for (const auto& schema : alternatives(root_)) {
      if (const auto properties = member_of(schema, "properties"); properties.is(kind::dict)) {
        for (const auto& [name, parameter] : properties.as_dict()) {
          spend(1 + std::ssize(name.as_bytes()));
          add_types(parameter, types[std::string(name.as_bytes())]);
          if (const auto fallback = member_of(parameter, "default"); fallback.is_defined()) {
            spend(fallback.deep_cost());
            defaults.emplace(name.as_bytes(), canonical_json(fallback));
          }
        }
      }
    }
    std::vector<tool_parameter> all;
    all.reserve(types.size());
    for (const auto& [name, own] : types) {
      all.push_back({name, {own.begin(), own.end()}, defaults[name]});
    }
    return all;
  }

private:
  void spend(std::int64_t reads) {
    reads_left_ -= reads;
    if (reads_left_ < 0) {
      throw failure(errc::invalid_request, "the schemas in tools are too intricate", "tools");
    }
  }

  value::list read(const value& schema, std::string_view key) {
    auto items = each_of(member_of(schema, key));
    spend(std::ssize(items));
    return items;
  }

  /// `schema`, and all that it is composed of or refers to. A reference to nothing is undefined.
  value::list alternatives(const value& schema) {
    value::list all{schema};
    std::set<std::string> followed;
    for (std::size_t at = 0; at < all.size(); ++at) {
      for (const auto* key : {"anyOf", "oneOf", "allOf"}) {
        const auto parts = read(all[at], key);
        all.insert(all.end(), parts.begin(), parts.end());
      }
      for (const auto& reference : read(all[at], "$ref")) {
        const auto pointer = reference.is(kind::text) ? reference.as_bytes() : "";
        spend(std::ssize(pointer));
        if (followed.emplace(pointer).second) {
          all.push_back(follow_reference(root_, pointer));
        }
      }
    }
    return all;
  }

  void add_types(const value& parameter, std::set<std::string>& types) {
    for (const auto& schema : alternatives(parameter)) {
      if (!schema.is_defined()) {
        types.insert({"object", "array"});
      }
      const auto choices = read(schema, "enum");
      for (const auto& type : read(schema, "type")) {
        // Choices without null rule it out, and one of them may be the word "None".
        if (type.is(kind::text) && std::ranges::count(json_types, type.as_bytes()) > 0 &&
            (choices.empty() || type.as_bytes() != "null")) {
          types.emplace(type.as_bytes());
        }
      }
      for (const auto& choice : choices) {
        types.insert(type_of(choice));
      }
      if (const auto constant = member_of(schema, "const"); constant.is_defined()) {
        types.insert(type_of(constant));
      }
    }
  }

  value root_;
  std::int64_t& reads_left_;
};

}  // namespace

tool_declarations parse_tool_declarations(std::string_view json, bool sorts_keys,
                                          jinja::json_reader& reader,
                                          const std::vector<std::string>& unlisted) {
  tool_declarations declared;
  if (json.empty()) {
    return declared;
  }
  const auto tools = reader.read(json::standard_json(json), sorts_keys);
  if (!tools || !tools->is(kind::list)) {
    throw failure(errc::invalid_request, "tools must be a JSON array", "tools");
  }
  auto reads_left = base_schema_reads + 16 * std::ssize(json);
  const std::set<std::string_view> hidden(unlisted.begin(), unlisted.end());
  value::list tidied;
  for (const auto& tool : tools->as_list()) {
    const auto function = member_of(tool, "function");
    const auto name = member_of(function, "name");
    if (!name.is(kind::text) || !name.is_true() || name.as_bytes().size() > max_tool_name_bytes) {
      throw failure(errc::invalid_request,
                    fmt::format("tools[{}] needs a function.name of 1 to {} bytes",
                                declared.signatures.size(), max_tool_name_bytes),
                    "tools");
    }
    declared.schemas.push_back(member_of(function, "parameters"));
    declared.signatures.push_back({std::string(name.as_bytes()),
                                   schema_reader(declared.schemas.back(), reads_left).parameters(),
                                   member_of(function, "strict").is_true()});
    if (!hidden.contains(name.as_bytes())) {
      tidied.push_back(without_nulls(tool, true));
    }
  }
  declared.tools = value(std::move(tidied));
  return declared;
}

const tool_parameter* find_parameter(const tool_signature& tool, std::string_view name) {
  const auto found =
      std::ranges::lower_bound(tool.parameters, name, std::less<>(), &tool_parameter::name);
  return found != tool.parameters.end() && found->name == name ? &*found : nullptr;
}

std::string canonical_json(const value& given) {
  return std::string(
      jinja::to_json(with_whole_reals_as_integers(given), {.sort_keys = true}).bytes());
}

void check_tool_choice(const chat_prompt& chat, const tool_declarations& tools) {
  const auto require = [](bool holds, const char* fault) {
    if (!holds) {
      throw failure(errc::invalid_request, fault, "tool_choice");
    }
  };
  if (chat.choice == tool_choice::required || chat.choice == tool_choice::named) {
    require(!tools.signatures.empty(), "tool_choice demands a call, but there are no tools");
    require(chat.add_generation_prompt || chat.continue_final_message,
            "tool_choice demands a call, but add_generation_prompt is false");
  }
  std::set<std::string_view> declared;
  for (const auto& tool : tools.signatures) {
    declared.insert(tool.name);
  }
  for (const auto& name :
       chat.choice == tool_choice::named ? std::vector{chat.named_tool} : chat.allowed_tools) {
    require(declared.contains(name), "tool_choice names a function that is not among the tools");
  }
}

}  // namespace troupe::tokenizer
