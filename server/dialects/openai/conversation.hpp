// Messages and tools, as the chat, responses and tokenize routes take them.
#pragma once

#include <string>

#include "troupe/config/support/json.hpp"
#include "troupe/server/dialects/call.hpp"

namespace troupe::server {

/// A string, or a list of text parts, which are joined with nothing between them.
std::string read_content(const json::value& content, const parse_context& context);

/// "developer" becomes "system", and "function" becomes "tool".
std::string read_role(const json::value& role);

/// A string, kept byte for byte, or an object.
std::string read_arguments(const json::value& arguments);

/// Reads `tool_choice`, `parallel_tool_calls`, `chat_template_kwargs` and the effort and budget of
/// reasoning.
void read_chat_settings(const json::value& request, const parse_context& context,
                        chat_prompt& chat);

/// Reads `messages` and all that goes with them in a chat completion.
chat_prompt read_chat_prompt(const json::value& request, const parse_context& context);

}  // namespace troupe::server
