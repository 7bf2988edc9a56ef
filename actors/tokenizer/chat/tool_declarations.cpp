#include "troupe/actors/tokenizer/chat/tool_declarations.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/origins.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {
namespace {

using jinja::kind;
using jinja::value;

/// The array is at depth 0, a tool at 1 and its function at 2. Below that, null is a schema's
/// value.
constexpr int function_depth = 2;
/// OpenAI allows 64.
constexpr std::size_t max_tool_name_bytes = 512;
constexpr std::int64_t max_schema_reads = std::int64_t{4} << 20U;

constexpr std::array<std::string_view, 7> json_types{"string", "null",  "boolean", "integer",
                                                     "number", "array", "object"};

/// The parser has bounded the depth.
value tidy(const value& given, int depth, bool sorts_keys) {
  if (given.is(kind::list)) {
    value::list items;
    for (const auto& item : given.as_list()) {
      items.push_back(tidy(item, depth + 1, sorts_keys));
    }
    return value(std::move(items));
  }
  if (!given.is(kind::dict)) {
    return given;
  }
  std::vector<value::member> members;
  for (const auto& [key, member] : given.as_dict()) {
    if (depth > function_depth || !member.is(kind::none)) {
      members.emplace_back(key, tidy(member, depth + 1, sorts_keys));
    }
  }
  if (sorts_keys) {
    std::sort(members.begin(), members.end(),
              [](const auto& left, const auto& right) { return is_less(left.first, right.first); });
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

/// The types that a parameter's schema names: itself, in its alternatives, or by reference.
/// `reads_left` bounds the work, since references may form cycles and be shared.
std::set<std::string> types_of(const value& parameter, const value& root,
                               std::int64_t& reads_left) {
  std::set<std::string> types;
  std::set<std::string> followed;
  for (value::list schemas{parameter}; !schemas.empty();) {
    const auto schema = std::move(schemas.back());
    schemas.pop_back();
    const auto read = [&](std::string_view key) {
      auto items = each_of(member_of(schema, key));
      reads_left -= std::ssize(items);
      if (reads_left < 0) {
        throw failure(errc::invalid_request, "the schemas in tools are too intricate", "tools");
      }
      return items;
    };
    for (const auto& type : read("type")) {
      if (type.is(kind::text) && std::ranges::count(json_types, type.as_bytes()) > 0) {
        types.emplace(type.as_bytes());
      }
    }
    for (const auto& choice : read("enum")) {
      types.insert(type_of(choice));
    }
    if (const auto constant = member_of(schema, "const"); constant.is_defined()) {
      types.insert(type_of(constant));
    }
    for (const auto* key : {"anyOf", "oneOf", "allOf"}) {
      const auto parts = read(key);
      schemas.insert(schemas.end(), parts.begin(), parts.end());
    }
    for (const auto& reference : read("$ref")) {
      const auto pointer = reference.is(kind::text) ? reference.as_bytes() : "";
      reads_left -= std::ssize(pointer);
      if (const auto target = follow_reference(root, pointer); !target.is_defined()) {
        types.insert({"object", "array"});
      } else if (followed.emplace(pointer).second) {
        schemas.push_back(target);
      }
    }
  }
  return types;
}

void add_text_parameters(const value& function, tool_signature& tool, std::int64_t& reads_left) {
  const auto parameters = member_of(function, "parameters");
  const auto properties = member_of(parameters, "properties");
  if (!properties.is(kind::dict)) {
    return;
  }
  for (const auto& [name, schema] : properties.as_dict()) {
    auto types = types_of(schema, parameters, reads_left);
    if (types.erase("string") > 0) {
      tool.text_parameters.push_back({std::string(name.as_bytes()), {types.begin(), types.end()}});
    }
  }
}

}  // namespace

tool_declarations parse_tool_declarations(std::string_view json, bool sorts_keys) {
  tool_declarations declared;
  if (json.empty()) {
    return declared;
  }
  const auto tools = jinja::json_reader(client_origin, max_client_values).read(json);
  if (!tools || !tools->is(kind::list)) {
    throw failure(errc::invalid_request, "tools must be a JSON array", "tools");
  }
  auto reads_left = max_schema_reads;
  for (const auto& tool : tools->as_list()) {
    const auto function = member_of(tool, "function");
    const auto name = member_of(function, "name");
    if (!name.is(kind::text) || !name.is_true() || name.as_bytes().size() > max_tool_name_bytes) {
      throw failure(errc::invalid_request,
                    fmt::format("tools[{}] needs a function.name of 1 to {} bytes",
                                declared.signatures.size(), max_tool_name_bytes),
                    "tools");
    }
    declared.signatures.push_back({std::string(name.as_bytes())});
    add_text_parameters(function, declared.signatures.back(), reads_left);
  }
  declared.tools = tidy(*tools, 0, sorts_keys);
  return declared;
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
  if (chat.choice == tool_choice::named) {
    require(std::ranges::count(tools.signatures, chat.named_tool, &tool_signature::name) > 0,
            "tool_choice names a function that is not among the tools");
  }
}

}  // namespace troupe::tokenizer
