// Request fields that several dialects share. Null means absent and unknown keys are ignored; a
// feature that we lack is accepted at its neutral value and refused at any other.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/config/support/json.hpp"
#include "troupe/server/dialects/call.hpp"

namespace troupe::server {

/// Of a model name, request id, stream id or cache salt. They are copied into every chunk or
/// prompt.
inline constexpr std::size_t max_name_bytes = 1024;

std::string read_name(const json::value& field, std::string_view fallback = {});

/// Refuses each of `keys` that is neither absent, false, 0 nor empty.
void refuse_unsupported(const json::value& fields, std::initializer_list<std::string_view> keys);

std::shared_ptr<const std::vector<std::string>> read_stop_strings(const json::value& field,
                                                                  const parse_context& context);

/// Reads what chooses and stops tokens, but for the seed and the token counts, whose names differ.
/// The engine checks the ranges. `call` learns what the request calls its grammar.
generate_request read_sampling(const json::value& fields, const sampling_params& defaults,
                               const parse_context& context, generation_call& call);
/// The checkpoint's recommendation, unless the server is told to use OpenAI's.
sampling_params chat_sampling_defaults(const parse_context& context);

struct thinking_wish {
  std::optional<bool> is_on;
  std::string_view effort;
};

/// For `chat_prompt`: the server's defaults, then the wish, then `chat_template_kwargs`. The last
/// of them that sets a variable counts.
std::string template_arguments(const json::value& request, const thinking_wish& wish,
                               const parse_context& context);

/// An item of `chat_prompt::tools`. `parameters` is JSON, and may be null.
std::string function_tool(std::string_view name, std::string_view description,
                          std::string_view parameters, bool is_strict);

/// A text, a list of token ids, or a list of either.
one_or_many<prompt> read_prompts(const json::value& field, const parse_context& context);

/// One value for all of `count` prompts, or a list with one for each.
std::vector<json::value> for_each_prompt(const json::value& field, std::size_t count);

/// Gives each prompt its `cache_salt` and `extra_key`, and its `rid` or else an empty id.
void read_identity(const json::value& request, generation_call& call);

}  // namespace troupe::server
