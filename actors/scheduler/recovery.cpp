// The part of the scheduler that carries sequences over the death of the workers.
#include <algorithm>

#include <fmt/core.h>

#include "troupe/actors/scheduler/scheduler.hpp"

namespace troupe::scheduling {

void scheduler::lose_workers() {
  TROUPE_ENSURE(!plan_is_out_);
  blame_steps_in_flight();
  const auto waiting = queue_.next(queue_.waiting());
  for (auto sequence = waiting.rbegin(); sequence != waiting.rend(); ++sequence) {
    leave_queue(**sequence);
    send_back(**sequence);
  }
  for (auto sequence = running_.rbegin(); sequence != running_.rend(); ++sequence) {
    queue_.leave_seat(**sequence);
    if (!(*sequence)->has_ended()) {
      send_back(**sequence);
    }
  }
  running_.clear();
  leaving_.clear();
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    if (const scheduled_sequence& sequence = (next++)->second; sequence.has_ended()) {
      forget(sequence);
    }
  }

  in_flight_.clear();
  unreported_.clear();
  first_live_step_ = next_step_;
  has_stalled_ = false;
  isolating_ =
      isolating_ || std::any_of(arriving_.begin(), arriving_.end(),
                                [](const auto* sequence) { return sequence->is_suspect(); });
}

void scheduler::limit_context(std::int32_t context_length) {
  for (scheduled_sequence* sequence : std::exchange(arriving_, {})) {
    if (sequence->known() + std::min(sequence->spec().max_tokens, 1) > context_length) {
      output_.sequences.push_back(sequence->fail(
          {errc::context_overflow,
           fmt::format("the workers restarted with less memory: the context length is {} tokens, "
                       "and this request has {}",
                       context_length, sequence->known())}));
      forget(*sequence);
      continue;
    }
    if (const auto room = context_length - sequence->prompt_tokens;
        sequence->spec().max_tokens > room) {
      sequence_spec shortened = sequence->spec();
      shortened.max_tokens = room;
      sequence->request->spec = std::make_shared<const sequence_spec>(std::move(shortened));
    }
    arriving_.push_back(sequence);
  }
}

void scheduler::blame_steps_in_flight() {
  for (scheduled_sequence* sequence : running_) {
    if (sequence->steps_in_flight == 0 || sequence->has_ended()) {
      continue;
    }
    if (isolating_) {
      output_.sequences.push_back(sequence->fail(
          {errc::worker_failed,
           "the workers died three times on this request, at last running alone", "prompt"}));
    } else {
      ++sequence->crashes;
      sequence->cleared_at =
          std::max({sequence->cleared_at, sequence->planned + 1, sequence->known() + 1});
    }
  }
}

/// A suspect that gets past the position of its crashes is cleared, and leaves so that the next
/// suspect can run alone.
void scheduler::clear_of_suspicion(scheduled_sequence& sequence) const {
  if (sequence.known() < sequence.cleared_at) {
    return;
  }
  sequence.crashes = 0;
  if (isolating_ && !sequence.leaving) {
    sequence.leaving = departure_reason::preempted;
  }
}

void scheduler::add_next_suspect(step_plan& plan) {
  if (!running_.empty() || queue_.waiting() > 0 || !in_flight_.empty()) {
    return;
  }
  const auto suspect = std::find_if(arriving_.begin(), arriving_.end(),
                                    [](const auto* sequence) { return sequence->is_suspect(); });
  isolating_ = suspect != arriving_.end();
  if (isolating_) {
    add_arrival(plan, **suspect);
    arriving_.erase(suspect);
  }
}

}  // namespace troupe::scheduling
