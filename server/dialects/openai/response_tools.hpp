// The kinds of tools in /v1/responses. To a model each of them is a function.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/config/support/json.hpp"
#include "troupe/server/dialects/call.hpp"

namespace troupe::server {

enum class tool_kind : std::uint8_t {
  function,
  custom,  ///< It takes one text, which the model writes as the parameter `input`.
  search,  ///< `tool_search`, with which the model asks the client for more tools.
};

struct response_tool {
  tool_kind kind = tool_kind::function;
  std::string name;
  std::string name_space;
  std::string function;   ///< As an item of `chat_prompt::tools`.
  bool is_listed = true;  ///< Otherwise the model learns of it from a search's output.
};

using response_tools = std::vector<response_tool>;

inline constexpr std::string_view search_tool_name = "tool_search";

/// Whether OpenAI's servers would run the tools of this type, or have run this item. Troupe cannot,
/// so it passes both over.
bool is_hosted(std::string_view type);

/// `bytes` counts what a request's tools take as functions. With a namespace's name in each, that
/// can be far more than the request.
response_tools read_response_tools(const json::value& tools, const parse_context& context,
                                   std::size_t& bytes);

/// What the model calls a tool.
std::string function_name(std::string_view name_space, std::string_view name);

/// Of several with one name, the last counts; but a search does not hide one that was listed.
response_tools without_repeats(const response_tools& tools);

/// Sets the chat's tools.
void offer(const response_tools& tools, chat_prompt& chat);

/// Null if the model names none of them. It may leave out a namespace that tells no two apart.
const response_tool* find_called(const response_tools& tools, std::string_view called);

std::string arguments_of_input(std::string_view input);
/// The arguments themselves, if they hold no `input`.
std::string input_of_arguments(std::string_view arguments);

std::int64_t bytes_of(const response_tools& tools);

}  // namespace troupe::server
