#include "troupe/actors/tokenizer/request/validation.hpp"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include <fmt/core.h>

#include "troupe/config/support/utf8.hpp"

namespace troupe::tokenizer {
namespace {

[[noreturn]] void refuse(const char* field, std::string_view fault) {
  throw failure(errc::invalid_request, fmt::format("{} {}", field, fault), field);
}

/// NaN fails both comparisons.
template <class Number>
void check_range(const char* field, Number value, Number lowest, Number highest) {
  if (!(value >= lowest && value <= highest)) {
    refuse(field, fmt::format("must be between {} and {}, not {}", lowest, highest, value));
  }
}

template <class Number>
void check_at_least(const char* field, Number value, Number lowest) {
  if (!(value >= lowest && value <= std::numeric_limits<Number>::max())) {
    refuse(field, fmt::format("must be a finite number of at least {}, not {}", lowest, value));
  }
}

void check_size(const char* field, std::size_t size, std::size_t most, const char* unit) {
  if (size > most) {
    refuse(field, fmt::format("may have at most {} {}, not {}", most, unit, size));
  }
}

void check_biases(const std::vector<logit_bias>& biases, std::int32_t vocab_size) {
  check_size("logit_bias", biases.size(), max_logit_biases, "entries");
  std::unordered_set<token_id> seen;
  for (const auto& [token, bias] : biases) {
    check_token_ids({&token, 1}, vocab_size, "logit_bias");
    check_range("logit_bias", bias, -max_logit_bias, max_logit_bias);
    if (!seen.insert(token).second) {
      refuse("logit_bias", fmt::format("names token {} twice", token));
    }
  }
}

void check_sampling(const sampling_params& sampling, std::int32_t vocab_size) {
  check_at_least("temperature", sampling.temperature, 0.F);
  check_at_least("top_k", sampling.top_k, 0);
  check_range("top_p", sampling.top_p, 0.F, 1.F);
  check_range("min_p", sampling.min_p, 0.F, 1.F);
  check_range("frequency_penalty", sampling.frequency_penalty, -2.F, 2.F);
  check_range("presence_penalty", sampling.presence_penalty, -2.F, 2.F);
  check_range("repetition_penalty", sampling.repetition_penalty, min_repetition_penalty, 2.F);
  check_biases(sampling.logit_biases, vocab_size);
}

void check_stop_strings(const stop_conditions& stop, const engine_options& limits,
                        bool has_vocabulary) {
  std::vector<std::string_view> strings(stop.strings.begin(), stop.strings.end());
  if (stop.shared_strings) {
    strings.insert(strings.end(), stop.shared_strings->begin(), stop.shared_strings->end());
  }
  check_size("stop", strings.size(), limits.max_stop_strings, "strings");
  for (const auto& string : strings) {
    if (!has_vocabulary) {
      refuse("stop", "needs text, and this model has no tokenizer files");
    }
    check_size("stop", string.size(), limits.max_stop_string_bytes, "bytes in a string");
    if (string.empty() || !is_valid_utf8(string)) {
      refuse("stop", "strings must be valid UTF-8 and not empty");
    }
  }
}

}  // namespace

void check_token_ids(std::span<const token_id> tokens, std::int32_t vocab_size, const char* field) {
  for (const auto token : tokens) {
    if (token < 0 || token >= vocab_size) {
      refuse(field,
             fmt::format("has the token id {}, but ids run from 0 to {}", token, vocab_size - 1));
    }
  }
}

void check_chat(const chat_prompt& chat, std::int32_t vocab_size) {
  if (chat.messages.empty()) {
    refuse("messages", "must not be empty");
  }
  check_at_least("thinking_token_budget", chat.thinking_budget.value_or(0), 0);
  for (const auto& message : chat.messages) {
    if (message.role.empty()) {
      refuse("messages", "must each have a role");
    }
    if (!message.generated_tokens.empty() && message.role != "assistant") {
      refuse("messages", "may have generated tokens only in the role of assistant");
    }
    check_token_ids(message.generated_tokens, vocab_size, "messages");
  }
}

void check_parameters(const generate_request& request, const engine_options& limits,
                      std::int32_t vocab_size, bool has_vocabulary) {
  check_sampling(request.sampling, vocab_size);

  const auto& stop = request.stop;
  check_at_least("max_tokens", stop.max_tokens.value_or(0), 0);
  check_range("min_tokens", stop.min_tokens, 0,
              stop.max_tokens.value_or(std::numeric_limits<std::int32_t>::max()));
  check_size("stop_token_ids", stop.tokens.size(), max_stop_tokens, "ids");
  check_token_ids(stop.tokens, vocab_size, "stop_token_ids");
  check_stop_strings(stop, limits, has_vocabulary);

  check_range("top_logprobs", request.logprobs.top, 0, std::min(max_top_logprobs, vocab_size));
  check_at_least("logprob_start_len", request.logprobs.prompt_after.value_or(0), 0);
  check_range("n", request.samples, 1, limits.max_samples);
  check_size("cache_salt", request.cache_salt.size(), max_cache_salt_bytes, "bytes");
  check_size("grammar", request.grammar ? request.grammar->text.size() : 0, max_grammar_bytes,
             "bytes");
  check_at_least("window", request.window.value_or(1), 1);
}

}  // namespace troupe::tokenizer
