#include "troupe/actors/scheduler/scheduler.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace troupe::scheduling {

scheduler::scheduler(const engine_options& options)
    : token_budget_(options.step_tokens()),
      max_running_(options.max_running_requests),
      max_queued_(options.max_queued_requests),
      pacer_(options.step_tokens()) {}

void scheduler::submit(submit_sequences submitted) {
  // Those that the next step can start do not count as queued.
  const std::int64_t room = max_queued_ + (pool_full_ ? 0 : free_seats()) - queued();
  if (std::ssize(submitted.seeds) > room) {
    throw failure(errc::overloaded,
                  fmt::format("the queue is full: --max-queued-requests is {}", max_queued_));
  }
  const std::int64_t tokens = std::ssize(submitted.spec.prompt) * std::ssize(submitted.seeds);
  if (held_tokens_ > 0 && held_tokens_ + tokens > max_held_tokens) {
    throw failure(
        errc::overloaded,
        fmt::format("the queue is full: its prompts may come to {} tokens", max_held_tokens));
  }
  held_tokens_ += tokens;
  const auto spec = std::make_shared<const sequence_spec>(std::move(submitted.spec));
  for (std::size_t sample = 0; sample < submitted.seeds.size(); ++sample) {
    const sequence_id id{submitted.first_id.value() + sample};
    const auto [entry, is_new] = sequences_.try_emplace(id, id, spec, submitted.seeds[sample]);
    TROUPE_ENSURE(is_new);
    entry->second.submitted_at = clock_;
    arriving_.push_back(&entry->second);
  }
}

void scheduler::drop(std::span<const sequence_id> ids) {
  for (const sequence_id id : ids) {
    const auto found = sequences_.find(id);
    if (found == sequences_.end() || found->second.has_ended()) {
      continue;
    }
    scheduled_sequence& sequence = found->second;
    if (sequence.phase == phase::arriving) {
      std::erase(arriving_, &sequence);
      forget(sequence);
    } else {
      sequence.leaving = departure_reason::ended;
      note_leaving(sequence);
    }
  }
}

std::optional<step_plan> scheduler::next_plan() {
  if (plan_is_out_) {
    return std::nullopt;
  }
  step_plan plan{.step = next_step_, .token_budget = token_budget_};
  add_departures(plan);
  add_arrivals(plan);
  const bool has_news = !plan.departures.empty() || !plan.arrivals.empty();
  worth_planning_ = worth_planning_ || has_news;
  if (worth_planning_ && std::ssize(in_flight_) < max_steps_in_flight) {
    add_candidates(plan);
    worth_planning_ = false;
    pool_full_ = pool_full_ && !running_.empty();
  }
  if (!has_news && plan.decodes.empty() && plan.prefills.empty()) {
    return std::nullopt;
  }
  plan.sampled = std::exchange(unreported_, {});
  plan_is_out_ = true;
  ++next_step_;
  return plan;
}

void scheduler::on_planned(step_planned planned) {
  TROUPE_ENSURE(plan_is_out_ && planned.step + 1 == next_step_);
  plan_is_out_ = false;
  for (const expected_hit& expected : planned.expected_hits) {
    if (scheduled_sequence& sequence = find(expected.id); leave_queue(sequence)) {
      enqueue(sequence, expected.tokens);
      worth_planning_ = true;
    }
  }
  for (const sequence_id id : planned.too_long) {
    if (scheduled_sequence& sequence = find(id); !sequence.has_ended()) {
      output_.sequences.push_back(sequence.fail(
          {errc::context_overflow, "the prompt and its output do not fit the cache's memory"}));
      note_leaving(sequence);
    }
  }
  for (const admission& admitted : planned.admissions) {
    start(admitted);
  }
  if (!planned.stalled.empty()) {
    preempt_for(planned.stalled.front());
  }
  if (planned.pool_full() || !planned.spans.empty()) {
    pool_full_ = planned.pool_full();
  }
  if (!planned.spans.empty()) {
    record(std::move(planned));
  }
  if (early_result_) {
    step_result result = std::move(*early_result_);
    early_result_.reset();
    absorb(std::move(result));
  }
}

void scheduler::on_result(step_result result) {
  if (result.step < first_live_step_) {
    return;
  }
  if (in_flight_.empty()) {
    TROUPE_ENSURE(plan_is_out_ && !early_result_);
    early_result_ = std::move(result);
  } else {
    absorb(std::move(result));
  }
}

bool scheduler::is_busy() const {
  const auto ended = std::count_if(leaving_.begin(), leaving_.end(),
                                   [](const auto* sequence) { return sequence->has_ended(); });
  return std::ssize(sequences_) > ended;
}

bool scheduler::has_departures() const {
  return std::any_of(leaving_.begin(), leaving_.end(),
                     [](const auto* sequence) { return sequence->can_depart(); });
}

engine_stats scheduler::stats() const {
  engine_stats stats = totals_;
  stats.running = static_cast<std::int32_t>(running_.size());
  stats.queued = static_cast<std::int32_t>(queued());
  stats.steps_in_flight = static_cast<std::int32_t>(in_flight_.size());
  return stats;
}

scheduled_sequence& scheduler::find(sequence_id id) {
  const auto found = sequences_.find(id);
  TROUPE_ENSURE(found != sequences_.end());
  return found->second;
}

bool scheduler::leave_queue(const scheduled_sequence& sequence) {
  return waiting_.erase({sequence.deadline, sequence.id}) > 0;
}

/// A preempted sequence has been waited for already, so it goes ahead of all that came after it.
void scheduler::enqueue(scheduled_sequence& sequence, std::int32_t expected_hit) {
  const std::int32_t cold_tokens =
      sequence.cache.preemptions > 0 ? 0 : sequence.prefill_tokens - expected_hit;
  sequence.deadline = sequence.submitted_at + patience * cold_tokens;
  waiting_.emplace(sequence.deadline, sequence.id);
}

void scheduler::note_leaving(scheduled_sequence& sequence) {
  leave_queue(sequence);
  if (std::find(leaving_.begin(), leaving_.end(), &sequence) == leaving_.end()) {
    leaving_.push_back(&sequence);
  }
}

/// To the head of the arrivals, as if the cache manager had never heard of it.
void scheduler::send_back(scheduled_sequence& sequence) {
  if (sequence.phase == phase::running) {
    ++sequence.cache.preemptions;
    ++totals_.preemptions;
  }
  sequence.leaving.reset();
  sequence.phase = phase::arriving;
  sequence.planned = 0;
  sequence.steps_in_flight = 0;
  arriving_.push_front(&sequence);
}

void scheduler::add_departures(step_plan& plan) {
  for (scheduled_sequence* sequence : std::exchange(leaving_, {})) {
    if (!sequence->leaving || !sequence->can_depart()) {
      leaving_.push_back(sequence);
      continue;
    }
    const departure leaves{sequence->id, *sequence->leaving};
    plan.departures.push_back(leaves);
    std::erase(running_, sequence);
    if (sequence->has_ended()) {
      forget(*sequence);
    } else {
      send_back(*sequence);
    }
  }
}

void scheduler::add_arrival(step_plan& plan, scheduled_sequence& sequence) {
  sequence.phase = phase::waiting;
  sequence.prefill_tokens = sequence.known();
  enqueue(sequence, 0);
  plan.arrivals.push_back(sequence.make_arrival());
}

void scheduler::add_arrivals(step_plan& plan) {
  if (isolating_) {
    add_next_suspect(plan);
  }
  for (std::int64_t tokens = 0; !isolating_ && !arriving_.empty() && tokens < max_arrival_tokens;) {
    tokens += arriving_.front()->known();
    add_arrival(plan, *arriving_.front());
    arriving_.pop_front();
  }
}

void scheduler::add_candidates(step_plan& plan) const {
  std::vector<std::pair<std::int64_t, sequence_id>> prefills;
  for (const scheduled_sequence* sequence : running_) {
    if (sequence->wants_decode()) {
      plan.decodes.push_back({sequence->id});
    } else if (sequence->wants_prefill()) {
      prefills.emplace_back(sequence->deadline, sequence->id);
    }
  }
  std::copy_n(waiting_.begin(), std::min(free_seats(), std::ssize(waiting_)),
              std::back_inserter(prefills));
  std::sort(prefills.begin(), prefills.end());
  for (const auto& [deadline, id] : prefills) {
    plan.prefills.push_back(id);
  }
  if (!plan.decodes.empty()) {
    plan.work_budget = pacer_.work_budget();
  }
}

void scheduler::forget(const scheduled_sequence& sequence) {
  held_tokens_ -= sequence.prompt_tokens;
  sequences_.erase(sequences_.find(sequence.id));
}

void scheduler::start(const admission& admitted) {
  scheduled_sequence& sequence = find(admitted.id);
  leave_queue(sequence);
  sequence.phase = phase::running;
  sequence.planned = admitted.cached_tokens;
  if (sequence.cache.preemptions == 0) {
    sequence.cache.cached_tokens = admitted.cached_tokens;
    sequence.cache.matched_tokens = admitted.matched_tokens;
  }
  running_.push_back(&sequence);
  clock_ += admission_ticks;
}

void scheduler::record(step_planned planned) {
  step_record step{.step = planned.step, .spans = std::move(planned.spans)};
  for (const planned_span& share : step.spans) {
    scheduled_sequence& sequence = find(share.id);
    sequence.planned += share.length;
    ++sequence.steps_in_flight;
    if (share.position < sequence.prefill_tokens) {
      step.prefill_work += share.length * token_work(share.position);
      totals_.prefill_tokens += share.length;
      clock_ += share.length;
    }
  }
  in_flight_.push_back(std::move(step));
  worth_planning_ = true;
}

/// The youngest gives way, so the oldest always finishes. If the youngest itself is stalled, it
/// waits where it is. Nobody is preempted while another's memory is about to come back.
void scheduler::preempt_for(sequence_id stalled) {
  scheduled_sequence& youngest = *running_.back();
  if (leaving_.empty() && youngest.id != stalled) {
    youngest.leaving = departure_reason::preempted;
    note_leaving(youngest);
  }
}

void scheduler::absorb(step_result result) {
  TROUPE_ENSURE(!in_flight_.empty());
  const step_record step = std::move(in_flight_.front());
  in_flight_.pop_front();
  TROUPE_ENSURE(result.step == step.step && result.sequences.size() == step.spans.size());

  for (std::size_t index = 0; index < step.spans.size(); ++index) {
    const planned_span& share = step.spans[index];
    TROUPE_ENSURE(result.sequences[index].id == share.id);
    const auto found = sequences_.find(share.id);
    if (found == sequences_.end()) {
      continue;  // It ended while this step was in flight.
    }
    scheduled_sequence& sequence = found->second;
    --sequence.steps_in_flight;
    const std::int32_t known = sequence.known();
    auto output =
        sequence.absorb(std::move(result.sequences[index]), share.position + share.length);
    for (std::int32_t position = known; position < sequence.known(); ++position) {
      unreported_.push_back({share.id, sequence.generated[position - sequence.prompt_tokens]});
    }
    if (share.position >= sequence.prefill_tokens && sequence.known() > known) {
      unreported_.back().rejected_drafts = share.length - (sequence.known() - known);
      sequence.planned -= unreported_.back().rejected_drafts;
    }
    if (output) {
      totals_.generated_tokens += std::ssize(output->tokens);
      output_.sequences.push_back(std::move(*output));
    }
    clear_of_suspicion(sequence);
    if (sequence.leaving) {
      note_leaving(sequence);
    }
  }
  pacer_.observe(step.prefill_work, result.device_us);
  ++totals_.steps;
  totals_.device_busy_us += result.device_us;
  totals_.experts_per_layer = result.experts_per_layer;
  worth_planning_ = true;
}

}  // namespace troupe::scheduling
