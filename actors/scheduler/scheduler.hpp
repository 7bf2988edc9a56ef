// Decides what runs in each step. All of the scheduler actor but its mailbox.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "troupe/actors/scheduler/prefill_pacer.hpp"
#include "troupe/actors/scheduler/scheduled_sequence.hpp"
#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/control.hpp"

namespace troupe::scheduling {

/// Decodes go first. Prefills, running or waiting, follow by deadline: the time of submission plus
/// a multiple of the tokens to compute, on a clock that counts the prefill served. So short and
/// cached prompts overtake long and cold ones, but each only for a bounded amount of work.
///
/// After every event, call `next_plan` and `take_output`. One plan is out at a time.
class scheduler {
public:
  /// How many tokens of others may pass a prompt for each token that it has to compute.
  static constexpr std::int64_t patience = 4;
  /// What an admission adds to the clock, so that fully cached prompts cannot pass without end.
  static constexpr std::int64_t admission_ticks = 256;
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

  /// The workers have died, and the cache with them; no plan may be out. Every sequence arrives
  /// again with the tokens that it has. Those that were in two crashes then run one at a time,
  /// and one that crashes the workers alone fails.
  void lose_workers();

  /// Unset while a plan is out, and when there is nothing new to ask.
  std::optional<step_plan> next_plan();
  step_output take_output() { return std::exchange(output_, {}); }

  /// Whether any sequence still has a reader.
  bool is_busy() const;
  /// Whether every sequence has departed in a plan, too.
  bool is_empty() const { return sequences_.empty(); }
  /// Whether a sequence could depart, and waits only for the next plan.
  bool has_departures() const;
  bool has_plan_out() const { return plan_is_out_; }
  /// Without the cache's.
  engine_stats stats() const;

private:
  /// What a step was given. Its result is read against this.
  struct step_record {
    std::uint64_t step = 0;
    std::vector<planned_span> spans;
    double prefill_work = 0;
  };

  scheduled_sequence& find(sequence_id id);
  std::int64_t free_seats() const { return max_running_ - std::ssize(running_); }
  std::int64_t queued() const { return std::ssize(arriving_) + std::ssize(waiting_); }
  bool leave_queue(const scheduled_sequence& sequence);
  void enqueue(scheduled_sequence& sequence, std::int32_t expected_hit);
  void note_leaving(scheduled_sequence& sequence);

  void send_back(scheduled_sequence& sequence);
  void blame_steps_in_flight();
  void clear_of_suspicion(scheduled_sequence& sequence) const;
  void add_next_suspect(step_plan& plan);

  void add_departures(step_plan& plan);
  void add_arrival(step_plan& plan, scheduled_sequence& sequence);
  void add_arrivals(step_plan& plan);
  void add_candidates(step_plan& plan) const;

  void forget(const scheduled_sequence& sequence);
  void start(const admission& admitted);
  void record(step_planned planned);
  void preempt_for(sequence_id stalled);
  void absorb(step_result result);

  std::int32_t token_budget_;
  std::int64_t max_running_;
  std::int64_t max_queued_;
  prefill_pacer pacer_;

  std::unordered_map<sequence_id, scheduled_sequence> sequences_;
  std::deque<scheduled_sequence*> arriving_;
  std::set<std::pair<std::int64_t, sequence_id>> waiting_;  ///< By deadline.
  std::vector<scheduled_sequence*> running_;                ///< By admission.
  std::vector<scheduled_sequence*> leaving_;                ///< Until their departure is planned.
  std::int64_t clock_ = 0;
  std::int64_t held_tokens_ = 0;

  std::uint64_t next_step_ = 0;
  std::uint64_t first_live_step_ = 0;  ///< Earlier steps went to workers that have died.
  bool isolating_ = false;             ///< Suspects run one at a time, and all others wait.
  bool plan_is_out_ = false;
  bool worth_planning_ = false;  ///< Something has changed since candidates were last offered.
  bool pool_full_ = false;
  std::deque<step_record> in_flight_;
  std::optional<step_result> early_result_;
  std::vector<sampled_token> unreported_;
  step_output output_;
  engine_stats totals_;
};

}  // namespace troupe::scheduling
