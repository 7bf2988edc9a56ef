// What workers are told and what they answer. Pool entries appear here by physical id only.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "troupe/protocol/geometry.hpp"
#include "troupe/protocol/inner/drafts.hpp"
#include "troupe/protocol/inner/ids.hpp"
#include "troupe/protocol/inner/tiers.hpp"
#include "troupe/protocol/sampling.hpp"

namespace troupe {

/// Batches that a worker may hold at once: one running, and one queued behind it.
inline constexpr std::int32_t max_steps_in_flight = 2;
/// Checkpoints that one batch may write, over all of its sequences.
inline constexpr std::int32_t max_batch_checkpoints = 256;

struct load_model {};

/// One rank's part of its host's memory.
struct host_allowance {
  std::int64_t free_bytes = 0;       ///< The most that the host tier can take.
  std::int64_t suggested_bytes = 0;  ///< The most that it takes if the user names no size.
  bool is_apart = false;             ///< The device has other memory than this.
};

struct worker_report {
  cache_geometry geometry;
  std::int64_t free_bytes = 0;       ///< The most that the pool can take.
  std::int64_t suggested_bytes = 0;  ///< What it takes if the user names no size.
  std::string device;
  std::string device_name;
  step_cost cost;
  host_allowance host;
  bool has_draft_head = false;
};

/// Whose physical ids a worker accepts. A restart raises the epoch.
struct pool_identity {
  translator_id translator;
  std::uint32_t epoch = 0;

  friend bool operator==(const pool_identity&, const pool_identity&) = default;
};

struct bind_worker {
  pool_identity identity;
  cache_geometry geometry;
  std::int64_t pool_bytes = 0;
  bool reports_results = false;  ///< True for the first worker only.
  std::int64_t host_bytes = 0;   ///< The host tier's.
};

struct worker_bound {};

struct page_copy {
  physical_page from;
  physical_page to;
};

struct state_copy {
  physical_state from;
  physical_state to;
};

struct state_clear {
  physical_state state;
};

/// A move is a copy whose source is then free. Source and destination never overlap.
using pool_transfer = std::variant<page_copy, state_copy, state_clear, host_copy, copy_fence>;

/// Gives a seat to a sequence: all that a worker keeps for it, rebuilt from its tokens.
struct seat_setup {
  seat_id seat;
  sampling_params sampling;  ///< Its seed is set.
  bool output_logprobs = false;
  std::int32_t top_logprobs = 0;
  /// `stop_tokens` are not sampled for positions below this.
  std::int32_t banned_until = 0;
  std::vector<token_id> stop_tokens;
  /// Only with penalties: the prompt, then what was generated before a preemption.
  std::vector<token_id> history;
  std::int32_t prompt_tokens = 0;
};

struct checkpoint_write {
  std::int32_t length = 0;  ///< The state after this many tokens of the sequence.
  physical_state state;
};

/// One sequence's share of a step: positions [position, position + length()).
struct batch_sequence {
  sequence_id id;
  seat_id seat;
  std::int32_t position = 0;
  /// Empty for one token that only the device knows yet: the last that this seat sampled.
  std::vector<token_id> tokens;
  std::vector<physical_page> pages;     ///< Covers [0, end()).
  std::optional<physical_state> state;  ///< Advanced in place. Unset if the model has none.
  /// Ascending, each within (position, end()].
  std::vector<checkpoint_write> checkpoints;
  /// Scores `scored_tokens[i]` as the successor of position `scored_from + i` of this share.
  std::int32_t scored_from = 0;
  std::vector<token_id> scored_tokens;
  bool sample = false;  ///< Draws the token that follows.
  bool masked = false;  ///< The draw waits for its mask in `step_masks`.
  /// Guesses at the tokens after a decode's own: all given, or all `head_draft`. Each is accepted
  /// while it equals the draw, short of a stop token, and the state consumes only those. Until the
  /// rejected ones are reported, the sequence's next share has no `tokens`, and a `position` that
  /// is too high by their number.
  std::vector<token_id> drafts;

  std::int32_t length() const {
    return static_cast<std::int32_t>((tokens.empty() ? 1 : tokens.size()) + drafts.size());
  }
  std::int32_t end() const { return position + length(); }
};

/// Runs in this order: transfers (one after another), seat set-ups, the forward pass. It holds at
/// most `chunked_prefill_size` tokens, decodes included. One without sequences is no step, and has
/// no result.
struct batch {
  pool_identity identity;
  std::uint64_t serial = 0;  ///< Counts this binding's batches from 0, without gaps.
  std::uint64_t step = 0;    ///< The plan's number, echoed in the result.
  std::vector<pool_transfer> transfers;
  std::vector<seat_setup> seats;
  std::vector<batch_sequence> sequences;
  std::vector<disk_job> disk_jobs;  ///< They count as ordered after the transfers.
};

struct token_mask {
  sequence_id id;
  /// Token t may be drawn if bit t % 32 of word t / 32 is set.
  std::vector<std::uint32_t> allowed;
  bool is_unread = false;  ///< Nobody will read this draw, so it needs no `allowed`.
  /// The masks after one draft, two, and so on. No draft is accepted that lacks its own.
  std::vector<std::vector<std::uint32_t>> after_drafts;
};

/// For the first worker, which alone draws: one mask for each `masked` sequence of a batch, in its
/// order. It may come before or after the batch. The forward pass does not wait for it, but the
/// draws and all later batches do. One of an earlier epoch is dropped.
struct step_masks {
  std::uint32_t epoch = 0;
  std::uint64_t step = 0;
  std::vector<token_mask> masks;
};

struct sequence_result {
  sequence_id id;
  std::vector<token_id> tokens;     ///< If it samples: the accepted drafts, then one more.
  std::vector<token_score> scores;  ///< One for each token, if its seat asks for them.
  std::vector<token_score> prompt_scores;
  bool not_finite = false;  ///< The logits held NaN or infinity, so nothing above is set.
};

struct step_result {
  std::uint64_t step = 0;
  std::vector<sequence_result> sequences;  ///< In the batch's order, one for each.
  std::int64_t device_us = 0;
  float experts_per_layer = 0;
};

/// From a worker's device to the worker itself: a batch has run.
struct device_signal {};

}  // namespace troupe
