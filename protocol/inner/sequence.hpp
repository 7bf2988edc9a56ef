// Between the tokenizer and the scheduler: validated token sequences, and what they produce.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/protocol/generation.hpp"
#include "troupe/protocol/inner/ids.hpp"

namespace troupe {

/// Who may hit a cache entry: sequences that are equal in both.
struct cache_namespace {
  std::string tenant;
  std::string salt;

  friend auto operator<=>(const cache_namespace&, const cache_namespace&) = default;
};

/// What all samples of a request have in common.
struct sequence_spec {
  std::vector<token_id> prompt;
  /// Ascending prompt lengths at which a later prompt is likely to diverge: the end of the system
  /// and tool block, of the last user message if a template will drop the thinking after it, and of
  /// the last message.
  std::vector<std::int32_t> boundaries;
  cache_namespace owner;
  std::optional<std::uint64_t> group;  ///< As in `generate_request`.
  sampling_params sampling;            ///< Each sample replaces its seed.
  logprob_options logprobs;
  std::int32_t max_tokens = 0;  ///< The prompt plus this fits the context length.
  std::int32_t min_tokens = 0;
  std::vector<token_id> stop_tokens;  ///< Ascending.
  bool masked = false;                ///< Each draw waits for a mask in `next_masks`.
};

/// The samples of one request. All are queued, or none is (`errc::overloaded`).
struct submit_sequences {
  sequence_spec spec;
  sequence_id first_id;              ///< The other samples have the ids that follow.
  std::vector<std::uint64_t> seeds;  ///< One for each sample.
};

/// Precedes all output of the submitted sequences.
struct sequences_queued {};

/// Ends sequences whose reader has gone or has seen a stop string. The sender has settled their
/// ends with its client, so nothing answers this; output already on its way is to be dropped.
struct drop_sequences {
  std::vector<sequence_id> sequences;
};

struct sequence_output {
  sequence_id id;
  std::vector<token_id> tokens;
  std::vector<token_score> scores;         ///< One for each token, if they were asked for.
  std::vector<token_score> prompt_scores;  ///< All of them, in the sequence's first output.
  cache_usage cache;
  std::optional<generation_end> end;  ///< `stop` (at the last token), `length` or `failed`.
  std::vector<token_id> drafts;  ///< If it is masked: those of its next step, which need masks too.
};

/// What one step produced.
struct step_output {
  std::vector<sequence_output> sequences;
};

/// Gives the tokenizer the context length, which is known once the pool is.
struct open_tokenizer {
  std::int32_t context_length = 0;
};

struct tokenizer_opened {
  bool has_vocabulary = false;
  std::vector<token_id> stop_tokens;  ///< The model's and the tokenizer's.
};

/// Ends every open request with this error and stops the tokenizer, as the engine goes down.
struct fail_requests {
  troupe::error error;
};

}  // namespace troupe
