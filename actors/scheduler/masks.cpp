// The part of the scheduler that brings each masked draw together with its mask.
//
// A step is planned before the tokens that its masks depend on are known, so that the masks are
// filled while its forward pass runs. One that comes late holds up the whole step.
#include <algorithm>

#include "troupe/actors/scheduler/scheduler.hpp"

namespace troupe::scheduling {
namespace {

/// Of a mask's delay, this much never counts, however short the steps are.
constexpr std::int64_t least_hidden_us = 1000;
/// So that a sequence can work off one very slow mask.
constexpr std::int64_t debt_ceiling_us = 10 * most_mask_debt_us;

token_mask masks_for(const next_mask& next, std::span<const token_id> drafts) {
  token_mask masks{next.id, next.allowed};
  const auto end = std::ranges::mismatch(next.after_drafts, drafts, {}, &draft_mask::draft).in1;
  std::ranges::transform(next.after_drafts.begin(), end, std::back_inserter(masks.after_drafts),
                         &draft_mask::allowed);
  return masks;
}

}  // namespace

void scheduler::on_masks(next_masks arrived) {
  const auto hidden_us = std::max(last_step_us_ / 2, least_hidden_us);
  for (next_mask& mask : arrived.masks) {
    const auto found = sequences_.find(mask.id);
    if (found == sequences_.end() || found->second.has_ended()) {
      continue;
    }
    scheduled_sequence& sequence = found->second;
    TROUPE_ENSURE(!sequence.mask && mask.generated == std::ssize(sequence.generated));
    worth_planning_ = worth_planning_ || !sequence.may_be_planned();
    sequence.mask = std::move(mask);
    sequence.mask_debt_us = std::clamp<std::int64_t>(
        sequence.mask_debt_us + arrived.delay_us - hidden_us, 0, debt_ceiling_us);
  }
}

void scheduler::on_patience_tick() {
  const auto awaited = awaits_masks() ? std::optional(in_flight_.front().step) : std::nullopt;
  if (std::exchange(awaited_at_last_tick_, awaited) != awaited || !awaited) {
    return;
  }
  std::vector<scheduled_sequence*> late;
  for (const masked_draw& draw : in_flight_.front().awaited_masks) {
    if (lacks_mask(in_flight_.front(), draw)) {
      late.push_back(&find(draw.id));
    }
  }
  if (late.size() == sequences_.size()) {
    return;  // They delay nobody else.
  }
  for (scheduled_sequence* sequence : late) {
    sequence->leaving = departure_reason::abandoned;
    sequence->mask_debt_us = debt_ceiling_us;
    note_leaving(*sequence);
  }
}

std::vector<step_masks> scheduler::take_masks() {
  std::vector<step_masks> complete;
  for (step_record& step : in_flight_) {
    if (step.awaited_masks.empty() || std::ranges::any_of(step.awaited_masks, [&](auto& draw) {
          return lacks_mask(step, draw);
        })) {
      continue;
    }
    auto& masks = complete.emplace_back(step_masks{.step = step.step}).masks;
    for (const masked_draw& draw : std::exchange(step.awaited_masks, {})) {
      // The sequence keeps its mask, since the workers may die before they have used it.
      const scheduled_sequence* reader = find_reader(draw.id);
      masks.push_back(reader != nullptr ? masks_for(*reader->mask, draw.drafts)
                                        : token_mask{.id = draw.id, .is_unread = true});
    }
  }
  return complete;
}

/// Null unless what is drawn for the sequence will be read.
scheduled_sequence* scheduler::find_reader(sequence_id id) {
  const auto found = sequences_.find(id);
  return found != sequences_.end() && found->second.is_read() ? &found->second : nullptr;
}

/// A sequence's mask is for its oldest draw in flight.
bool scheduler::lacks_mask(const step_record& step, const masked_draw& draw) {
  const scheduled_sequence* reader = find_reader(draw.id);
  return reader != nullptr && (!reader->mask || (draw.is_decode && reader->steps_in_flight > 1 &&
                                                 step.step > in_flight_.front().step));
}

}  // namespace troupe::scheduling
