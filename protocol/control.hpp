// The engine's other requests: readiness, tokenization, statistics and flushing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/protocol/geometry.hpp"
#include "troupe/protocol/ids.hpp"
#include "troupe/protocol/prompt.hpp"
#include "troupe/protocol/sampling.hpp"

namespace troupe {

/// Answered with `model_info` once the engine serves, or with the error that ended its start.
struct await_ready {};

struct model_info {
  std::string model_type;
  std::vector<std::string> architectures;
  std::string device;  ///< "cpu" or "cuda".
  std::string device_name;
  std::int32_t vocab_size = 0;
  std::int32_t context_length = 0;  ///< The longest prompt plus output that is served.
  bool has_tokenizer = false;       ///< Without one, only token ids are served.
  std::vector<token_id> stop_tokens;
  sampling_params default_sampling;  ///< The checkpoint's recommendation.
  cache_geometry geometry;
  std::int64_t pool_bytes = 0;
  std::int32_t chunked_prefill_size = 0;
  step_cost cost;
  std::int64_t host_cache_bytes = 0;  ///< On each rank.
};

/// Answered at once, with `engine_health`.
struct get_health {};

struct engine_health {
  bool serving = false;  ///< False while it starts, its workers restart, or a GPU is stuck.
  std::int64_t restarts = 0;
};

struct tokenize_request {
  troupe::prompt prompt;
  std::string tenant;  ///< Tenants take turns at the threads that work on long texts.
};

struct tokenized {
  std::vector<token_id> tokens;
};

struct detokenize_request {
  std::vector<token_id> tokens;
  bool skip_special_tokens = true;
  std::string tenant;                     ///< As in `tokenize_request`.
  std::optional<std::int64_t> max_bytes;  ///< A longer text is refused before it is built.
};

struct detokenized {
  std::string text;
};

/// Empties the cache, in every tier. Refused with `errc::busy` while requests run or wait.
struct flush_cache {};

struct cache_flushed {};

/// Writes to the disk tier, if there is one, what only the faster tiers hold. Send it before a
/// stop.
struct save_cache {};

struct cache_saved {};

struct get_stats {};

/// The host tier on each rank, or the disk tier's folder. All is 0 for a tier that is off.
struct tier_stats {
  std::int64_t capacity_bytes = 0;
  std::int64_t used_bytes = 0;
  std::int64_t transfers = 0;  ///< In flight.
  // Totals since the start.
  std::int64_t hit_tokens = 0;  ///< Those that no faster tier had.
  std::int64_t written_bytes = 0;
  std::int64_t read_bytes = 0;
  std::int64_t failures = 0;  ///< Reads and writes that failed, found damage or took too long.
};

/// `free + cached + active` is the pool; so is `free + kv + checkpoint + live_state`.
struct cache_stats {
  std::int64_t pool_bytes = 0;
  std::int64_t free_bytes = 0;
  std::int64_t cached_bytes = 0;  ///< Evictable.
  std::int64_t active_bytes = 0;  ///< Held or locked by running sequences.
  std::int64_t kv_bytes = 0;
  std::int64_t checkpoint_bytes = 0;
  std::int64_t live_state_bytes = 0;
  std::int64_t checkpoints = 0;
  // Totals since the start.
  std::int64_t lookups = 0;
  std::int64_t hits = 0;
  std::int64_t lookup_tokens = 0;
  std::int64_t hit_tokens = 0;
  std::int64_t tokens_without_checkpoint = 0;  ///< Their KV matched, but they were computed again.
  std::int64_t checkpoints_taken = 0;
  std::int64_t evicted_pages = 0;
  std::int64_t evicted_checkpoints = 0;
  std::int64_t moved_pages = 0;
  std::int64_t moved_states = 0;

  tier_stats host;
  tier_stats disk;
};

/// Totals since the start.
struct speculation_stats {
  std::int64_t chains = 0;  ///< One for each sequence in each step in which it had drafts.
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;

  /// The tokens that a chain yields on average, as SGLang counts them.
  double accept_length() const { return chains > 0 ? 1 + share(accepted_tokens, chains) : 0; }
  double accept_rate() const {
    return drafted_tokens > 0 ? share(accepted_tokens, drafted_tokens) : 0;
  }

private:
  static double share(std::int64_t part, std::int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  }
};

struct engine_stats {
  std::int32_t running = 0;
  std::int32_t queued = 0;
  std::int32_t steps_in_flight = 0;  ///< Also those whose requests have been cancelled.
  bool restarting = false;
  // Totals since the start.
  std::int64_t steps = 0;
  std::int64_t prefill_tokens = 0;
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;
  std::int64_t device_busy_us = 0;
  float experts_per_layer = 0;  ///< Distinct routed experts in the last step; 0 for a dense model.
  cache_stats cache;
  speculation_stats speculation;
};

}  // namespace troupe
