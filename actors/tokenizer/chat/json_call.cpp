#include "troupe/actors/tokenizer/chat/json_call.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/bare_value.hpp"
#include "troupe/actors/tokenizer/chat/call_ids.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/config/support/json_syntax.hpp"

namespace troupe::tokenizer {

std::optional<tool_call_delta> read_json_call(std::string_view json, std::string_view key,
                                              std::int32_t index, const reply_rules& rules) {
  const auto member = [&](std::string_view wanted) { return json::member_text(json, wanted); };
  const auto name = json::is_object(json) ? jinja::from_json(member("name"), jinja::template_origin)
                                          : std::nullopt;
  if (!name || !name->is(jinja::kind::text) || !name->is_true()) {
    return std::nullopt;
  }
  const auto tool = std::ranges::find(rules.tools, name->as_bytes(), &tool_signature::name);
  auto arguments = member(key);
  if (arguments.empty() && tool != rules.tools.end()) {
    arguments = member(key == "arguments" ? "parameters" : "arguments");  // Models know both.
    arguments = arguments.empty() && tool->parameters.empty() ? "{}" : arguments;
  }
  // A grammar admits no call of another tool, so that is an answer which only looks like one.
  if (!arguments.starts_with('{') || (rules.has_exact_calls && tool == rules.tools.end())) {
    return std::nullopt;
  }
  return tool_call_delta{index, format_call_id(name->as_bytes(), rules.first_call_number + index),
                         std::string(name->as_bytes()), std::string(arguments)};
}

schema::rule write_json_call(schema::rule_set& rules, std::span<const callable_tool> tools,
                             std::string_view key) {
  const auto call = rules.add();
  for (const auto& [name, arguments] : tools) {
    const auto head = fmt::format(R"({{"name": {}, "{}": )", as_json_string(name), key);
    rules.allow(call, schema::literal(head) + arguments + schema::literal("}"));
  }
  return call;
}

}  // namespace troupe::tokenizer
