// The tools that a chat offers to the model.
#pragma once

#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/protocol/inner/encoding.hpp"

namespace troupe::tokenizer {

struct tool_declarations {
  /// For the template: a list, or none. A tool's or function's member that is null is left out.
  jinja::value tools = jinja::value::none();
  std::vector<tool_signature> signatures;
  jinja::value::list schemas;  ///< For each signature, its `parameters`. They may be undefined.
};

/// Reads OpenAI's `tools` array; empty text declares none. Throws `failure` if it is malformed.
tool_declarations parse_tool_declarations(std::string_view json, bool sorts_keys,
                                          jinja::json_reader& reader,
                                          const std::vector<std::string>& unlisted = {});

/// Null if the tool does not declare it.
const tool_parameter* find_parameter(const tool_signature& tool, std::string_view name);

/// The same text for values that are the same in JavaScript, where 2.0 is 2.
std::string canonical_json(const jinja::value& given);

/// Throws `failure` if the chat demands a call that cannot be made.
void check_tool_choice(const chat_prompt& chat, const tool_declarations& tools);

}  // namespace troupe::tokenizer
