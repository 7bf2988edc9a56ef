// Decides what runs in each step. All of the scheduler actor but its mailbox.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "troupe/actors/scheduler/drafting/drafter.hpp"
#include "troupe/actors/scheduler/fair_queue.hpp"
#include "troupe/actors/scheduler/prefill_pacer.hpp"
#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/control.hpp"

namespace troupe::scheduling {

/// Decodes go first, and prefills follow in the order of the `fair_queue`. A running sequence is
/// preempted when its tenant or request holds more than its part of the seats or the pool.
///
/// After every event, call `take_masks`, `next_plan` and `take_output`. One plan is out at a time.
class scheduler {
public:
  /// How long a sequence keeps its place before it may have to give it to an equal.
  static constexpr std::uint64_t turn_steps = 256;
  /// How long a sequence waits between claims, and how long the queue stands still before a turn.
  static constexpr std::uint64_t claim_interval_steps = 32;
  /// Prompt tokens that one plan may carry beyond its first arrival, which bounds a step's cost.
  static constexpr std::int64_t max_arrival_tokens = 1 << 17;
  /// Of all requests' prompts together, which no other limit counts.
  static constexpr std::int64_t max_held_tokens = 1 << 28;

  explicit scheduler(const engine_options& options);

  /// Queues all of them, or throws `failure` with `errc::overloaded`.
  void submit(submit_sequences submitted);
  /// Unknown ids are ignored.
  void drop(std::span<const sequence_id> ids);
  void on_planned(step_planned planned);
  /// A step's result may come before the answer to its plan.
  void on_result(step_result result);

  /// A sequence that waited for the host or the disk can go on.
  void on_tiers_ready();
  /// With a flush of the cache: later drafts come from no earlier reply.
  void forget_replies() { drafter_.forget_replies(); }

  /// Those of unknown sequences are ignored.
  void on_masks(next_masks arrived);
  /// Call it at intervals while `awaits_masks`. A step that has waited for a whole interval goes on
  /// without the masks that it lacks, if others wait with it. Those sequences compute again.
  void on_patience_tick();

  /// The workers have died, and the cache with them; no plan may be out. Every sequence arrives
  /// again with the tokens that it has. Those that were in two crashes then run one at a time,
  /// and one that crashes the workers alone fails.
  void lose_workers();

  /// After `lose_workers`: the new pool may hold less. Sequences that are already too long fail,
  /// and the others end at this length at the latest.
  void limit_context(std::int32_t context_length);

  /// Unset while a plan is out, and when there is nothing new to ask.
  std::optional<step_plan> next_plan();
  /// For the steps that now have all of theirs.
  std::vector<step_masks> take_masks();
  step_output take_output() { return std::exchange(output_, {}); }

  /// Whether any sequence still has a reader.
  bool is_busy() const;
  /// Whether every sequence has departed in a plan, too.
  bool is_empty() const { return sequences_.empty(); }
  /// Whether a sequence could depart, and waits only for the next plan.
  bool has_departures() const;
  /// Whether the device's next draws lack a mask.
  bool awaits_masks() const {
    return !in_flight_.empty() && !in_flight_.front().awaited_masks.empty();
  }
  bool has_plan_out() const { return plan_is_out_; }
  /// Without the cache's.
  engine_stats stats() const;

private:
  /// While the pool is full: how often waiting sequences are offered again if nothing has changed,
  /// how many, and how many of them may claim memory for one tenant.
  static constexpr std::uint64_t retry_steps = 8;
  static constexpr std::int64_t lookahead = 64;
  static constexpr std::int64_t most_claims_a_tenant = 2;

  struct masked_draw {
    sequence_id id;
    bool is_decode = false;
    std::vector<token_id> drafts;
  };

  /// What a step was given. Its result is read against this.
  struct step_record {
    std::uint64_t step = 0;
    std::vector<planned_span> spans;
    double prefill_work = 0;
    step_size decodes;
    std::vector<sequence_id> drafted_by_head;
    std::vector<masked_draw> awaited_masks;  ///< Until their masks are taken.
  };

  scheduled_sequence& find(sequence_id id);
  std::int64_t free_seats() const { return seats_ - std::ssize(running_); }
  std::int64_t queued() const { return std::ssize(arriving_) + queue_.waiting(); }
  void leave_queue(scheduled_sequence& sequence);
  void note_leaving(scheduled_sequence& sequence);

  void send_back(scheduled_sequence& sequence);
  void blame_steps_in_flight();
  void clear_of_suspicion(scheduled_sequence& sequence) const;
  void add_next_suspect(step_plan& plan);

  void add_departures(step_plan& plan);
  void add_arrival(step_plan& plan, scheduled_sequence& sequence);
  void add_arrivals(step_plan& plan);
  std::vector<scheduled_sequence*> choose_waiting() const;
  void add_decodes(step_plan& plan);
  void add_candidates(step_plan& plan);

  void preempt(scheduled_sequence& victim, scheduled_sequence* claimant);
  void claim_seat();
  void lend_seat();
  void claim_memory(const step_planned& planned);
  void relieve(std::span<const sequence_id> stalled);
  std::int64_t memory_of(const scheduled_sequence& sequence) const;
  scheduled_sequence* find_memory_victim(const scheduled_sequence& claimant);

  scheduled_sequence* find_reader(sequence_id id);
  bool lacks_mask(const step_record& step, const masked_draw& draw);

  void forget(const scheduled_sequence& sequence);
  void start(const admission& admitted);
  void handle_shortage(const step_planned& planned);
  void record(step_planned planned);
  void count_drafts(const step_record& step, scheduled_sequence& sequence, std::int32_t drafted,
                    std::int32_t accepted);
  void absorb(step_result result);

  std::int32_t token_budget_;
  std::int64_t max_running_;
  std::int64_t seats_;  ///< No more than a step has tokens, so that every sequence gets one.
  std::int64_t max_queued_;
  prefill_pacer pacer_;
  drafter drafter_;

  std::unordered_map<sequence_id, scheduled_sequence> sequences_;
  std::deque<scheduled_sequence*> arriving_;
  fair_queue queue_;
  std::vector<scheduled_sequence*> running_;  ///< By admission.
  std::vector<scheduled_sequence*> leaving_;  ///< Until their departure is planned.
  /// The waiting sequence for which another was preempted. It alone is offered the place.
  scheduled_sequence* claimant_ = nullptr;
  /// The first that found no room in the pool. It stays first, and others may only pass it.
  scheduled_sequence* blocked_ = nullptr;
  bool claimant_offered_ = false;     ///< In the plan that is out.
  std::uint64_t last_admission_ = 0;  ///< A step, like the next.
  std::uint64_t next_retry_ = 0;
  std::uint64_t next_turn_ = 0;
  bool can_suspend_ = false;  ///< As in the last `step_planned`, like the next.
  std::int32_t state_tokens_ = 0;
  std::int64_t fetching_ = 0;  ///< So many more are offered, that those keep no seat from others.

  std::uint64_t next_step_ = 0;
  std::uint64_t first_live_step_ = 0;  ///< Earlier steps went to workers that have died.
  bool isolating_ = false;             ///< Suspects run one at a time, and all others wait.
  bool plan_is_out_ = false;
  bool worth_planning_ = false;  ///< Something has changed since candidates were last offered.
  bool has_stalled_ = false;     ///< A decode of the last step found no page.
  std::deque<step_record> in_flight_;
  std::optional<step_result> early_result_;
  std::int64_t last_step_us_ = 0;
  std::optional<std::uint64_t> awaited_at_last_tick_;  ///< A step.
  std::vector<sampled_token> unreported_;
  step_output output_;
  engine_stats totals_;
};

}  // namespace troupe::scheduling
