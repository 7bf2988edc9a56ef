// Between the tokenizer and its helpers, which encode long prompts on threads of their own.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/protocol/inner/ids.hpp"
#include "troupe/protocol/prompt.hpp"

namespace troupe {

struct encode_prompt {
  troupe::prompt prompt;
  std::optional<std::int64_t> token_limit;  ///< Encoding may give up once it is past this.
};

/// For formats that write a call's values without quotes.
struct tool_parameter {
  std::string name;
  std::vector<std::string> types;  ///< In JSON Schema's words. Empty if the schema names none.
};

struct tool_signature {
  std::string name;
  std::vector<tool_parameter> parameters;
};

enum class reasoning_start : std::uint8_t {
  never,     ///< Nothing is taken out of the reply as reasoning.
  possible,  ///< The reply may open it with its first token.
  open,      ///< The prompt has opened it.
};

/// What a chat prompt asks of the reply to it.
struct reply_rules {
  bool parse_tool_calls = false;
  std::int32_t first_call_number = 0;   ///< Calls are numbered over the whole conversation.
  std::vector<token_id> forced_tokens;  ///< The reply starts with these.
  std::vector<token_id> stop_tokens;    ///< In addition to the model's and the request's.
  std::vector<tool_signature> tools;
  bool is_one_call = false;  ///< No call after the first is wanted.
  reasoning_start reasoning = reasoning_start::never;
};

struct encoded_prompt {
  std::vector<token_id> tokens;
  bool complete = true;                  ///< False if encoding gave up; `tokens` is then a prefix.
  std::vector<std::int32_t> boundaries;  ///< As in `sequence_spec`.
  reply_rules reply;
};

}  // namespace troupe
