#include "troupe/actors/scheduler/scheduler.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace troupe::scheduling {
namespace {

/// A sequence that ends with drafts in flight departs a step later, and only then is its reply
/// cached. The next turn of its conversation must wait for that, or it would miss the reply.
bool awaits_reply_of(const scheduled_sequence& next, const scheduled_sequence& earlier) {
  const std::span prompt(next.spec().prompt);
  return earlier.leaving == departure_reason::ended && next.prompt_tokens >= earlier.known() &&
         next.spec().owner == earlier.spec().owner &&
         std::ranges::equal(earlier.generated,
                            prompt.subspan(earlier.prompt_tokens, earlier.generated.size()));
}

}  // namespace

scheduler::scheduler(const engine_options& options)
    : token_budget_(options.step_tokens()),
      max_running_(options.max_running_requests),
      seats_(std::min(options.max_running_requests, options.step_tokens())),
      max_queued_(options.max_queued_requests),
      pacer_(options.step_tokens()),
      drafter_(options) {}

void scheduler::submit(submit_sequences submitted) {
  // Those that the next step can start do not count as queued.
  const bool pool_full = blocked_ != nullptr || has_stalled_;
  const std::int64_t places = max_queued_ + (pool_full ? std::ssize(running_) : max_running_);
  const std::int64_t samples = std::ssize(submitted.seeds);
  if (!queue_.has_room(submitted.spec, &account::sequences, samples, places)) {
    throw failure(errc::overloaded,
                  fmt::format("the queue is full: --max-queued-requests is {}", max_queued_));
  }
  if (!is_empty() && !queue_.has_room(submitted.spec, &account::prompt_tokens,
                                      std::ssize(submitted.spec.prompt), max_held_tokens)) {
    throw failure(
        errc::overloaded,
        fmt::format("the queue is full: its prompts may come to {} tokens", max_held_tokens));
  }
  const auto request = queue_.open(std::move(submitted.spec), submitted.first_id, samples);
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    const sequence_id id{submitted.first_id.value() + sample};
    const auto [entry, is_new] = sequences_.try_emplace(id, id, request, submitted.seeds[sample]);
    TROUPE_ENSURE(is_new);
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
      sequence.leaving = sequence.is_read() ? departure_reason::ended : departure_reason::failed;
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
  if (has_news) {
    worth_planning_ = true;
    next_retry_ = 0;
  }
  // A worker starts no pass while the one before lacks its masks, and those bring forced text.
  const bool awaits_drafts = (drafter_.is_on() && awaits_masks()) ||
                             (!in_flight_.empty() && drafter_.should_await_result(last_step_us_));
  if (worth_planning_ && std::ssize(in_flight_) < max_steps_in_flight && !awaits_drafts) {
    claim_seat();
    add_candidates(plan);
    worth_planning_ = false;
  }
  if (!has_news && plan.decodes.empty() && plan.prefills.empty()) {
    // A sequence that was preempted just now may be able to depart at once.
    return has_departures() ? next_plan() : std::nullopt;
  }
  plan.sampled = std::exchange(unreported_, {});
  plan_is_out_ = true;
  ++next_step_;
  return plan;
}

void scheduler::on_planned(step_planned planned) {
  TROUPE_ENSURE(plan_is_out_ && planned.step + 1 == next_step_);
  plan_is_out_ = false;
  drafter_.set_has_head(planned.has_draft_head);
  for (const expected_hit& expected : planned.expected_hits) {
    if (scheduled_sequence& sequence = find(expected.id); queue_.dequeue(sequence)) {
      queue_.enqueue(sequence, expected.tokens);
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
  const std::int64_t fetching = std::min<std::int64_t>(planned.fetching, lookahead);
  worth_planning_ = std::exchange(fetching_, fetching) < fetching || worth_planning_;
  handle_shortage(planned);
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

void scheduler::on_tiers_ready() {
  worth_planning_ = true;
  next_retry_ = 0;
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

void scheduler::leave_queue(scheduled_sequence& sequence) {
  queue_.dequeue(sequence);
  claimant_ = claimant_ == &sequence ? nullptr : claimant_;
  blocked_ = blocked_ == &sequence ? nullptr : blocked_;
}

void scheduler::note_leaving(scheduled_sequence& sequence) {
  leave_queue(sequence);
  if (std::find(leaving_.begin(), leaving_.end(), &sequence) == leaving_.end()) {
    leaving_.push_back(&sequence);
  }
}

/// Makes the sequence arrive again, ahead of all other arrivals.
void scheduler::send_back(scheduled_sequence& sequence) {
  if (sequence.phase == phase::running) {
    ++sequence.cache.preemptions;
    ++totals_.preemptions;
  }
  sequence.leaving.reset();
  sequence.phase = phase::arriving;
  sequence.planned = 0;
  sequence.steps_in_flight = 0;
  sequence.drafting = {};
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
    if (std::erase(running_, sequence) > 0) {
      queue_.leave_seat(*sequence);
    }
    has_stalled_ = false;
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
  sequence.since = next_step_;
  queue_.enqueue(sequence, 0);
  plan.arrivals.push_back(sequence.make_arrival());
}

void scheduler::add_arrivals(step_plan& plan) {
  if (isolating_) {
    add_next_suspect(plan);
  }
  std::int64_t tokens = 0;
  for (auto next = arriving_.begin();
       !isolating_ && next != arriving_.end() && tokens < max_arrival_tokens;) {
    const auto is_awaited = [&](const auto* earlier) { return awaits_reply_of(**next, *earlier); };
    if (!(*next)->may_be_planned() || std::ranges::any_of(leaving_, is_awaited)) {
      ++next;
      continue;
    }
    tokens += (*next)->known();
    add_arrival(plan, **next);
    next = arriving_.erase(next);
  }
}

/// The waiting sequences to offer, in order. The cache manager admits them while it has seats.
std::vector<scheduled_sequence*> scheduler::choose_waiting() const {
  if (free_seats() == 0 || queue_.waiting() == 0) {
    return {};
  }
  if (claimant_ != nullptr) {
    return std::vector(leaving_.empty() ? 1 : 0, claimant_);
  }
  if (blocked_ == nullptr) {
    return queue_.next(free_seats() + fetching_);
  }
  if (next_step_ < next_retry_ && !running_.empty()) {
    return {};
  }
  auto chosen = queue_.next(lookahead);
  std::erase(chosen, blocked_);
  chosen.insert(chosen.begin(), blocked_);
  return chosen;
}

/// Drafts may take half of the tokens that the decodes leave, so that prompts go on too.
void scheduler::add_decodes(step_plan& plan) {
  std::vector<scheduled_sequence*> decoding;
  std::ranges::copy_if(running_, std::back_inserter(decoding), &scheduled_sequence::wants_decode);
  drafter_.choose(decoding, plan.step,
                  (token_budget_ - static_cast<std::int32_t>(decoding.size())) / 2);
  plan.decodes.reserve(decoding.size());
  for (const scheduled_sequence* sequence : decoding) {
    plan.decodes.push_back({sequence->id, sequence->drafting.drafts});
  }
}

void scheduler::add_candidates(step_plan& plan) {
  add_decodes(plan);
  std::vector<scheduled_sequence*> prefilling;
  std::ranges::copy_if(running_, std::back_inserter(prefilling),
                       &scheduled_sequence::wants_prefill);
  std::ranges::sort(prefilling, prefills_first);
  const auto waiting = choose_waiting();
  claimant_offered_ = claimant_ != nullptr && !waiting.empty();
  auto next = prefilling.begin();
  for (const scheduled_sequence* sequence : waiting) {
    for (; !claimant_offered_ && next != prefilling.end() && prefills_first(*next, sequence);
         ++next) {
      plan.prefills.push_back((*next)->id);
    }
    plan.prefills.push_back(sequence->id);
  }
  for (; next != prefilling.end(); ++next) {
    plan.prefills.push_back((*next)->id);
  }
  if (!plan.decodes.empty()) {
    plan.work_budget = pacer_.work_budget();
  }
}

void scheduler::forget(const scheduled_sequence& sequence) {
  if (sequence.leaving == departure_reason::ended) {
    drafter_.remember_reply(sequence);
  }
  queue_.close(sequence);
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
    sequence.cache.host_tokens = admitted.host_tokens;
    sequence.cache.disk_tokens = admitted.disk_tokens;
  }
  running_.push_back(&sequence);
  queue_.take_seat(sequence);
  sequence.passed = admitted.passed;
  sequence.since = last_admission_ = next_step_;
}

/// Nobody is preempted while another's memory is about to come back. A claimant keeps its claim
/// while it waits for the disk.
void scheduler::handle_shortage(const step_planned& planned) {
  can_suspend_ = planned.can_suspend;
  state_tokens_ = planned.state_tokens;
  if (planned.pool_full() || !planned.spans.empty()) {
    has_stalled_ = !planned.stalled.empty();
  }
  const bool was_offered = std::exchange(claimant_offered_, false);
  if (!planned.no_room.empty()) {
    next_retry_ = next_step_ + retry_steps;
    if (scheduled_sequence& first = find(planned.no_room.front()); !blocked_ && !first.leaving) {
      blocked_ = &first;
      worth_planning_ = true;  // Others may fit.
    }
  }
  if (!leaving_.empty()) {
    return;
  }
  if (!planned.stalled.empty()) {
    relieve(planned.stalled);
  } else if ((was_offered && planned.fetching == 0) || claimant_ == nullptr) {
    claim_memory(planned);
    worth_planning_ = worth_planning_ || was_offered;
  }
}

void scheduler::record(step_planned planned) {
  step_record step{.step = planned.step, .spans = std::move(planned.spans)};
  for (const planned_span& share : step.spans) {
    scheduled_sequence& sequence = find(share.id);
    sequence.planned += share.length;
    ++sequence.steps_in_flight;
    const bool is_decode = share.position >= sequence.prefill_tokens;
    auto& drafts = sequence.drafting.drafts;
    drafts.resize(std::min<std::size_t>(drafts.size(), share.length - 1));
    if (const auto& spec = sequence.spec();
        spec.masked && spec.max_tokens > 0 && sequence.planned >= sequence.prefill_tokens) {
      step.awaited_masks.push_back({share.id, is_decode, drafts});
    }
    if (!drafts.empty() && drafts.front() == head_draft) {
      step.drafted_by_head.push_back(share.id);
      step.decodes.head_rounds = std::max(step.decodes.head_rounds, share.length - 1);
    }
    if (is_decode) {
      step.decodes.add_sequence(share.position, sequence.spec().masked);
      step.decodes.drafts += share.length - 1;
    } else {
      step.prefill_work += share.length * token_work(share.position);
      totals_.prefill_tokens += share.length;
      queue_.charge_prefill(sequence, share.length);
    }
  }
  in_flight_.push_back(std::move(step));
  worth_planning_ = true;
}

void scheduler::count_drafts(const step_record& step, scheduled_sequence& sequence,
                             std::int32_t drafted, std::int32_t accepted) {
  ++totals_.speculation.chains;
  totals_.speculation.drafted_tokens += drafted;
  totals_.speculation.accepted_tokens += accepted;
  if (!sequence.has_ended() && std::ranges::count(step.drafted_by_head, sequence.id) > 0) {
    drafter_.observe_head(sequence.drafting, drafted, accepted);
  }
}

void scheduler::absorb(step_result result) {
  TROUPE_ENSURE(!in_flight_.empty());
  const step_record step = std::move(in_flight_.front());
  in_flight_.pop_front();
  TROUPE_ENSURE(result.step == step.step && result.sequences.size() == step.spans.size());

  output_.sequences.reserve(step.spans.size());
  unreported_.reserve(step.spans.size());
  for (std::size_t index = 0; index < step.spans.size(); ++index) {
    const planned_span& share = step.spans[index];
    TROUPE_ENSURE(result.sequences[index].id == share.id);
    const auto found = sequences_.find(share.id);
    if (found == sequences_.end()) {
      continue;  // It ended while this step was in flight.
    }
    scheduled_sequence& sequence = found->second;
    --sequence.steps_in_flight;
    drafter_.observe_forced(sequence, result.sequences[index].tokens);
    const std::int32_t known = sequence.known();
    auto output =
        sequence.absorb(std::move(result.sequences[index]), share.position + share.length);
    for (std::int32_t position = known; position < sequence.known(); ++position) {
      unreported_.push_back({share.id, sequence.generated[position - sequence.prompt_tokens]});
    }
    if (share.position >= sequence.prefill_tokens && share.length > 1 && sequence.known() > known) {
      const std::int32_t rejected = share.length - (sequence.known() - known);
      unreported_.back().rejected_drafts = rejected;
      sequence.planned -= rejected;
      count_drafts(step, sequence, share.length - 1, share.length - 1 - rejected);
    }
    if (output) {
      if (sequence.spec().masked && sequence.drafting.step > step.step) {
        output->drafts = sequence.drafting.drafts;
      }
      totals_.generated_tokens += std::ssize(output->tokens);
      output_.sequences.push_back(std::move(*output));
    }
    clear_of_suspicion(sequence);
    if (sequence.leaving) {
      note_leaving(sequence);
    }
  }
  last_step_us_ = result.device_us;
  pacer_.observe(step.prefill_work, result.device_us);
  if (step.prefill_work == 0) {
    drafter_.observe_step(step.decodes, result.device_us);
  }
  ++totals_.steps;
  totals_.device_busy_us += result.device_us;
  totals_.experts_per_layer = result.experts_per_layer;
  worth_planning_ = true;
}

}  // namespace troupe::scheduling
