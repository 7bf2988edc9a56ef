// Chooses each step's drafts: those that give the most tokens for the step's time.
#pragma once

#include "troupe/actors/scheduler/drafting/draft_costs.hpp"
#include "troupe/actors/scheduler/drafting/earlier_replies.hpp"
#include "troupe/actors/scheduler/drafting/source_odds.hpp"
#include "troupe/actors/scheduler/scheduled_sequence.hpp"
#include "troupe/config/engine_options.hpp"

namespace troupe::scheduling {

class drafter {
public:
  explicit drafter(const engine_options& options);

  bool is_on() const { return is_on_; }
  void set_has_head(bool has_head) { has_head_ = has_head; }

  /// Sets the drafts of the sequences that decode in a step: at most `most_tokens` in all.
  void choose(std::span<scheduled_sequence* const> decodes, std::uint64_t step,
              std::int32_t most_tokens);
  /// Whether the next drafts should wait for the result of those that were chosen last. Otherwise
  /// they assume that all of those were right, and are computed in vain if one was not.
  bool should_await_result(std::int64_t step_us) const;

  void observe_step(step_size size, std::int64_t device_us) { costs_.observe(size, device_us); }
  void observe_head(draft_state& state, std::int32_t drafted, std::int32_t accepted);
  /// Before the sequence takes in these tokens. Forced text is judged whether it was drafted or
  /// not.
  void observe_forced(scheduled_sequence& sequence, std::span<const token_id> drawn);
  /// For a sequence that has ended well.
  void remember_reply(const scheduled_sequence& sequence);
  void forget_replies() { replies_.clear(); }

private:
  bool catch_up(scheduled_sequence& sequence, std::int32_t& skim_budget);
  /// Its chances are those of being accepted, so they fall.
  guess offer_for(scheduled_sequence& sequence, std::int32_t& skim_budget);
  bool is_time_to_probe_head(step_size plain);
  std::vector<std::int32_t> choose_counts(std::span<const guess> offers, step_size size,
                                          std::int32_t most_tokens) const;

  bool is_on_;
  bool drafts_from_text_;
  bool keeps_replies_;
  std::optional<std::int32_t> fixed_count_;
  bool has_head_ = false;

  earlier_replies replies_;
  match_odds odds_;
  draft_costs costs_;
  source_odds head_odds_{0.75F};
  source_odds forced_odds_{0.9F};  ///< The text is certain, but not how the model cuts it.
  std::int32_t steps_without_head_ = 0;
  double doubt_ = 0;  ///< The share of the last step's sequences that will reject a text's draft.
};

}  // namespace troupe::scheduling
