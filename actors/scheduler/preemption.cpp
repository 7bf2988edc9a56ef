// The part of the scheduler that takes a seat or memory from one sequence for another.
#include <algorithm>

#include "troupe/actors/scheduler/scheduler.hpp"

namespace troupe::scheduling {
namespace {

/// The youngest of the running sequences that `eligible` accepts, among those of the tenant and
/// then the group with the most of a `measure`.
template <class Predicate>
scheduled_sequence* richest(std::span<scheduled_sequence* const> running,
                            std::int64_t account::*measure, Predicate eligible) {
  const auto wealth = [&](const scheduled_sequence* one) {
    return std::pair(one->tenant().*measure, one->group().*measure);
  };
  scheduled_sequence* found = nullptr;
  for (scheduled_sequence* sequence : running) {
    if (eligible(*sequence) && (found == nullptr || wealth(sequence) >= wealth(found))) {
      found = sequence;
    }
  }
  return found;
}

/// The sequence that gives way if another tenant, or else another group of the claimant's tenant,
/// has too much of a `measure`. `outweighs(victim, its account, the claimant's)` says if it has.
template <class Predicate>
scheduled_sequence* find_victim(std::span<scheduled_sequence* const> running,
                                const scheduled_sequence& claimant, std::int64_t account::*measure,
                                Predicate outweighs) {
  scheduled_sequence* victim = richest(running, measure, [&](const scheduled_sequence& one) {
    return &one.tenant() != &claimant.tenant() && outweighs(one, one.tenant(), claimant.tenant());
  });
  return victim != nullptr ? victim : richest(running, measure, [&](const scheduled_sequence& one) {
    return &one.tenant() == &claimant.tenant() && outweighs(one, one.group(), claimant.group());
  });
}

}  // namespace

void scheduler::preempt(scheduled_sequence& victim, scheduled_sequence* claimant) {
  victim.leaving = departure_reason::preempted;
  note_leaving(victim);
  if (claimant != nullptr) {
    claimant_ = claimant;
    claimant->next_claim = next_step_ + claim_interval_steps;
  }
}

/// A seat changes hands only if that leaves the giver with as many as the taker, so it stays there.
void scheduler::claim_seat() {
  if (free_seats() > 0 || queue_.waiting() == 0 || claimant_ != nullptr || !leaving_.empty()) {
    return;
  }
  const auto outweighs = [](const scheduled_sequence&, const account& giver, const account& taker) {
    return giver.running > taker.running + 1;
  };
  for (scheduled_sequence* head : queue_.claimants()) {
    if (head->next_claim > next_step_) {
      continue;
    }
    if (scheduled_sequence* victim = find_victim(running_, *head, &account::running, outweighs)) {
      preempt(*victim, head);
      return;
    }
  }
  if (next_step_ >= std::max(last_admission_ + claim_interval_steps, next_turn_)) {
    lend_seat();
  }
}

/// When seats are shared evenly and none comes free, the requests take turns.
void scheduler::lend_seat() {
  next_turn_ = next_step_ + claim_interval_steps;
  scheduled_sequence* taker = queue_.longest_unseated();
  // The giver may have to compute all its tokens again. Only a tenant's first seat is worth that.
  if (taker == nullptr || (!can_suspend_ && taker->tenant().running > 0)) {
    return;
  }
  const auto giver = std::ranges::find_if(running_, [&](const scheduled_sequence* one) {
    return next_step_ >= one->since + turn_steps && !one->wants_prefill() &&
           (&one->tenant() == &taker->tenant() || one->tenant().running > taker->tenant().running);
  });
  if (giver != running_.end()) {
    taker->tenant().last_turn = next_step_;
    preempt(**giver, taker);
  }
}

/// What the cache holds for a running sequence, roughly: the samples of a prompt split its cost.
std::int64_t scheduler::memory_of(const scheduled_sequence& sequence) const {
  return state_tokens_ + page_tokens + std::ssize(sequence.generated) +
         sequence.prompt_tokens / std::max<std::int64_t>(sequence.request->running, 1);
}

/// Memory is taken only from one that keeps twice what the taker has, since sizes drift.
scheduled_sequence* scheduler::find_memory_victim(const scheduled_sequence& claimant) {
  claimant.tenant().memory = claimant.group().memory = 0;
  for (const scheduled_sequence* sequence : running_) {
    sequence->tenant().memory = sequence->group().memory = 0;
  }
  for (const scheduled_sequence* sequence : running_) {
    sequence->tenant().memory += memory_of(*sequence);
    sequence->group().memory += memory_of(*sequence);
  }
  const std::int64_t wanted = claimant.phase == phase::running ? 0 : memory_of(claimant);
  return find_victim(
      running_, claimant, &account::memory,
      [&](const scheduled_sequence& one, const account& giver, const account& taker) {
        return giver.memory - memory_of(one) >= 2 * taker.memory + wanted;
      });
}

/// For waiting sequences that found no room.
void scheduler::claim_memory(const step_planned& planned) {
  const scheduled_sequence* earlier = std::exchange(claimant_, nullptr);
  std::vector<const tenant_account*> tried;
  for (const sequence_id id : planned.no_room) {
    scheduled_sequence& refused = find(id);
    const bool is_first = id == planned.no_room.front();
    if (refused.leaving || (&refused != earlier && refused.next_claim > next_step_) ||
        std::ranges::count(tried, &refused.tenant()) == most_claims_a_tenant) {
      continue;
    }
    tried.push_back(&refused.tenant());
    scheduled_sequence* victim = find_memory_victim(refused);
    // Those that passed it have had a turn's time to finish. One that has outgrown it stays, since
    // more would be computed again than is gained.
    if (victim == nullptr && is_first && planned.passing_closed &&
        (&refused == earlier || next_step_ >= last_admission_ + turn_steps)) {
      const auto passer = std::find_if(running_.rbegin(), running_.rend(), [&](const auto* one) {
        return one->passed && memory_of(*one) <= memory_of(refused);
      });
      victim = passer == running_.rend() ? nullptr : *passer;
    }
    if (victim != nullptr) {
      preempt(*victim, &refused);
      return;
    }
  }
}

/// For decodes that found no page. A tenant or request that holds far more than the last of them
/// gives way at once. Otherwise they wait for a sequence to end, until half of all are waiting.
/// Then the one that has computed least gives way, so the one that is furthest always finishes.
void scheduler::relieve(std::span<const sequence_id> stalled) {
  scheduled_sequence* victim = find_memory_victim(find(stalled.back()));
  if (victim == nullptr && 2 * stalled.size() >= running_.size()) {
    victim = *std::ranges::min_element(running_.rbegin(), running_.rend(), {},
                                       &scheduled_sequence::planned);
  }
  if (victim != nullptr && (stalled.size() > 1 || stalled.front() != victim->id)) {
    preempt(*victim, nullptr);
  }
}

}  // namespace troupe::scheduling
