// The three forms of a prompt.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "troupe/protocol/ids.hpp"

namespace troupe {

/// Raw text, in which the names of special tokens become those tokens.
struct text_prompt {
  std::string text;
  bool add_special_tokens = true;  ///< Whatever the tokenizer puts around a text, such as a BOS.
};

struct token_prompt {
  std::vector<token_id> tokens;
};

struct tool_call {
  std::string id;
  std::string name;
  std::string arguments;  ///< JSON text, replayed byte for byte.
};

/// Every string here stays text, even if it spells a special token.
struct chat_message {
  std::string role;
  std::string content;
  std::string name;
  std::string reasoning;
  std::vector<tool_call> tool_calls;
  std::string tool_call_id;
  /// For an assistant's message: the tokens that the engine produced for it, without the stop
  /// token. If given they stand for its body, so that the next turn hits the cache exactly.
  std::vector<token_id> generated_tokens;
};

enum class tool_choice : std::uint8_t { automatic, none, required, named };

struct chat_prompt {
  std::vector<chat_message> messages;
  std::string tools;  ///< OpenAI's `tools` array as JSON text, or empty.
  tool_choice choice = tool_choice::automatic;
  std::string named_tool;
  bool parallel_tool_calls = true;
  bool add_generation_prompt = true;
  bool continue_final_message = false;  ///< Leaves the last message open, and overrides the above.
  std::string template_arguments;       ///< A JSON object of template variables, or empty.
  bool separate_reasoning = true;       ///< Otherwise the reply's thinking is part of its text.
  std::vector<std::string> allowed_tools;   ///< Those that may be called. Empty allows all.
  std::vector<std::string> unlisted_tools;  ///< Left out of the prompt's list, and still callable.
  std::optional<std::int32_t> thinking_budget;  ///< After so many tokens the thinking must end.
};

using prompt = std::variant<text_prompt, chat_prompt, token_prompt>;

}  // namespace troupe
