// A sequence as the scheduler knows it, from its submission to its end.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "troupe/actors/scheduler/drafting/draft_state.hpp"
#include "troupe/protocol/inner/grammar.hpp"
#include "troupe/protocol/inner/plan.hpp"

namespace troupe::scheduling {

enum class phase : std::uint8_t {
  arriving,  ///< Unknown to the cache manager.
  waiting,   ///< Known, and holding nothing.
  running,
};

/// From this debt on, a sequence may no longer make a step wait for its mask.
inline constexpr std::int64_t most_mask_debt_us = 100'000;

struct tenant_account;
struct group_account;

/// What the samples of one prompt share.
struct submission {
  std::shared_ptr<const sequence_spec> spec;
  tenant_account* tenant = nullptr;
  group_account* group = nullptr;
  std::int64_t start = 0;  ///< Where on the tenant's clock their deadlines are counted from.
  std::int64_t sequences = 0;
  std::int64_t running = 0;
};

struct scheduled_sequence {
  scheduled_sequence(sequence_id name, std::shared_ptr<submission> shared, std::uint64_t own_seed);

  sequence_id id;
  std::shared_ptr<submission> request;
  std::uint64_t seed;
  std::vector<token_id> generated;  ///< The output that has come back.
  std::int32_t prompt_tokens;
  std::vector<token_score> prompt_scores;  ///< Gathered until the first output.
  cache_usage cache;

  scheduling::phase phase = phase::arriving;
  std::uint64_t since = 0;          ///< The step at which it began to wait, or to run.
  std::int64_t deadline = 0;        ///< On its tenant's clock.
  std::uint64_t next_claim = 0;     ///< No other is preempted for it before this step.
  bool passed = false;              ///< As in `admission`.
  std::int32_t prefill_tokens = 0;  ///< Those that it last arrived with.
  std::int32_t planned = 0;         ///< Positions that were hit or have been given to a step.
  std::int32_t steps_in_flight = 0;
  std::optional<departure_reason> leaving;  ///< Once this is set, it is planned no further.

  /// How often the workers died on a step with this sequence. The count is reset once it knows
  /// `cleared_at` tokens, which is past all those steps.
  std::int32_t crashes = 0;
  std::int32_t cleared_at = 0;

  std::optional<next_mask> mask;  ///< For the token after those that are known.
  /// By how much its masks have lately taken longer than a step can hide.
  std::int64_t mask_debt_us = 0;

  draft_state drafting;

  const sequence_spec& spec() const { return *request->spec; }
  tenant_account& tenant() const { return *request->tenant; }
  group_account& group() const { return *request->group; }
  bool is_suspect() const { return crashes >= 2; }
  std::int32_t known() const { return prompt_tokens + static_cast<std::int32_t>(generated.size()); }
  bool has_ended() const {
    return leaving == departure_reason::ended || leaving == departure_reason::failed;
  }
  /// Whether the tokens that are drawn for it from now on reach its reader.
  bool is_read() const { return !leaving || leaving == departure_reason::preempted; }
  /// A step is normally planned before its masks exist. One whose masks are slow waits for them.
  bool may_be_planned() const {
    return mask_debt_us < most_mask_debt_us || (mask && steps_in_flight == 0);
  }
  bool wants_prefill() const { return !leaving && planned < prefill_tokens; }
  bool wants_decode() const {
    return !leaving && planned >= prefill_tokens &&
           planned + 1 - prompt_tokens < spec().max_tokens && may_be_planned();
  }
  /// Whether the steps in flight allow it to depart. One that will return waits for all of them,
  /// and one that has ended only until every token that its state consumes is known.
  bool can_depart() const;

  arrival make_arrival() const;
  /// Takes in the result of a span that ended at `end`. Returns the output for its reader, if any.
  std::optional<sequence_output> absorb(sequence_result result, std::int32_t end);
  sequence_output fail(error cause);
};

}  // namespace troupe::scheduling
