// Between the tokenizer, the processes that run its grammars, and the scheduler.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/protocol/generation.hpp"
#include "troupe/protocol/inner/ids.hpp"

namespace troupe {

enum class reasoning_start : std::uint8_t {
  never,
  possible,  ///< The reply may open it with its first token.
  open,      ///< The prompt has opened it.
};

enum class call_rule : std::uint8_t {
  free,  ///< The model writes calls as it likes.
  forbidden,
  optional,  ///< If it writes any, they fit their tools' schemas.
  required,  ///< The reply is such calls, and nothing else.
};

/// All that limits the tokens of a reply.
struct reply_grammar {
  std::shared_ptr<const output_grammar> answer;  ///< Null leaves it free.
  call_rule calls = call_rule::free;
  bool is_one_call = false;
  std::string tools;                  ///< As in `chat_prompt`, with `has_exact_calls`.
  std::vector<std::string> callable;  ///< Empty for all of them.
  reasoning_start thinking = reasoning_start::never;
  std::optional<std::int32_t> thinking_budget;

  bool has_exact_calls() const {
    return calls == call_rule::optional || calls == call_rule::required;
  }
};

/// The samples of a request, whose ids start at the request's own. Each gets its first mask.
struct guided_request {
  request_id id;
  std::int32_t samples = 1;
  std::vector<token_id> stop_tokens;  ///< Besides the model's.
  std::int32_t min_tokens = 0;
  bool ignore_eos = false;
  bool wants_forced_tokens = false;
};

/// Moves a sequence on, and gets its next mask.
struct guided_step {
  sequence_id id;
  std::vector<token_id> tokens;
  std::vector<token_id> drafts;  ///< Guesses at the tokens that follow.
};

/// Carried out in the order of its fields.
struct grammar_work {
  std::shared_ptr<const reply_grammar> compile;  ///< In the first message alone.
  std::vector<guided_request> started;
  std::vector<guided_step> steps;
  std::vector<request_id> ended;
};

/// The mask that holds if a draft, and those before it, are drawn.
struct draft_mask {
  token_id draft = 0;
  std::vector<std::uint32_t> allowed;
  bool may_stop = false;
};

struct next_mask {
  sequence_id id;
  std::int32_t generated = 0;            ///< The tokens of output before the one that it is for.
  std::vector<std::uint32_t> allowed;    ///< As in `token_mask`. Empty at a dead end.
  bool may_stop = false;                 ///< Otherwise a stop token is a token like any other.
  std::vector<draft_mask> after_drafts;  ///< As far as the grammar allows the drafts.
  /// The tokens from here on, as far as the grammar leaves no choice of text.
  std::vector<token_id> forced;
};

struct grammar_result {
  std::vector<next_mask> masks;
  std::optional<std::int64_t> memory_bytes;  ///< After compiling, and after a request has ended.
  std::optional<troupe::error> error;        ///< The process has then ended.
};

/// For the scheduler. A masked sequence gets one after its submission, and one after each output.
struct next_masks {
  std::vector<next_mask> masks;
  std::int64_t delay_us = 0;  ///< How long they took.
};

}  // namespace troupe
