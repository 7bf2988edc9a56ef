// Between the scheduler and the cache manager. No pool index appears here.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "troupe/protocol/inner/batch.hpp"
#include "troupe/protocol/inner/sequence.hpp"

namespace troupe {

/// Has the workers load the model, sizes the pool by their smallest report, and binds them. Sent
/// again with new workers, it forgets the cache and all sequences, and raises the epoch.
struct open_pool {};

struct pool_opened {
  worker_report worker;  ///< The first worker's.
  std::int64_t pool_bytes = 0;
  std::int32_t max_sequence_tokens = 0;  ///< The longest sequence that can finish alone.
  std::int64_t host_bytes = 0;           ///< The host tier's, on each rank.
};

/// From the scheduler to itself, behind the submissions in its mailbox, so that they share a step.
struct plan_next_step {};

/// From the scheduler to itself, at intervals while a step waits for a mask.
struct mask_patience_tick {};

/// The context at which attention about doubles the cost of a prompt token.
inline constexpr double attention_parity_tokens = 32768;

/// The work of one prompt token at `position`, in units of a token without context.
constexpr double token_work(std::int32_t position) {
  return 1 + position / attention_parity_tokens;
}

/// Tells the cache manager of a sequence, so that later plans need only its id. Allocates nothing.
struct arrival {
  sequence_id id;
  std::shared_ptr<const sequence_spec> spec;  ///< One copy for all samples, and for both actors.
  std::uint64_t seed = 0;
  std::vector<token_id> generated;  ///< Before a preemption.
  /// The first position whose successor in the prompt is still to be scored. No hit passes it.
  std::optional<std::int32_t> score_from;
  bool resumed = false;
};

struct sampled_token {
  sequence_id id;
  token_id token = 0;
  std::int32_t rejected_drafts = 0;  ///< Of the step whose last token this is.
};

/// One token of a running sequence, and as many of the drafts as there is room for.
struct planned_decode {
  sequence_id id;
  std::vector<token_id> drafts;
};

enum class departure_reason : std::uint8_t {
  ended,      ///< What it computed is cached.
  preempted,  ///< The same, and it will arrive again.
  failed,     ///< What it computed is discarded.
  abandoned,  ///< Only its prompt is cached, since it drew without its mask. It will arrive again.
};

/// If what the sequence computed is cached, every token that it has consumed was reported by now.
struct departure {
  sequence_id id;
  departure_reason reason = departure_reason::ended;
};

/// Carried out in the order of its fields. One without candidates only keeps the books.
struct step_plan {
  std::uint64_t step = 0;
  std::vector<sampled_token> sampled;
  std::vector<departure> departures;
  std::vector<arrival> arrivals;
  std::vector<planned_decode> decodes;  ///< Oldest first.
  std::vector<sequence_id> prefills;    ///< Running and waiting ones, most urgent first.
  std::int32_t token_budget = 0;
  std::optional<double> work_budget;  ///< Bounds the prefills' `token_work`.
};

/// What the cache holds of an arrival at present.
struct expected_hit {
  sequence_id id;
  std::int32_t tokens = 0;
};

struct admission {
  sequence_id id;
  std::int32_t cached_tokens = 0;
  std::int32_t matched_tokens = 0;
  bool passed = false;  ///< A candidate ahead of it found no room.
  // As in `cache_usage`.
  std::int32_t host_tokens = 0;
  std::int32_t disk_tokens = 0;
};

/// Positions [position, position + length) of a sequence.
struct planned_span {
  sequence_id id;
  std::int32_t position = 0;
  std::int32_t length = 0;
};

struct step_planned {
  std::uint64_t step = 0;
  std::vector<expected_hit> expected_hits;
  std::vector<sequence_id> too_long;  ///< Arrivals that could not finish alone, and never run.
  std::vector<admission> admissions;
  std::vector<planned_span> spans;   ///< In the batch's order. Without any, no batch was sent.
  std::vector<sequence_id> stalled;  ///< Decodes that found no room for their next page.
  std::vector<sequence_id> no_room;  ///< Waiting candidates that the pool has no room for.
  /// The first of those would fit but for the sequences that have passed, so no more may pass.
  bool passing_closed = false;
  /// The pool could keep what a sequence has computed while it lends its seat to another.
  bool can_suspend = false;
  std::int32_t state_tokens = 0;  ///< How many tokens of KV take as much memory as a state.
  /// Candidates that were left waiting for the disk, or for another's entry to arrive.
  std::int32_t fetching = 0;
  std::int32_t restoring = 0;  ///< Running candidates whose hit is still on its way from the host.
  bool has_draft_head = false;

  bool pool_full() const { return !stalled.empty() || !no_room.empty(); }
};

}  // namespace troupe
