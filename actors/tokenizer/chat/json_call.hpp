// A call that is written as `{"name": NAME, KEY: {...}}`, where KEY depends on the model.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "troupe/actors/tokenizer/chat/call_format.hpp"

namespace troupe::tokenizer {

/// Unset if `json` is no such call. `index` counts the calls of the reply.
std::optional<tool_call_delta> read_json_call(std::string_view json, std::string_view key,
                                              std::int32_t index, const reply_rules& rules);

schema::rule write_json_call(schema::rule_set& rules, std::span<const callable_tool> tools,
                             std::string_view key);

}  // namespace troupe::tokenizer
