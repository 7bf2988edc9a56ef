#include "troupe/tests/simulation/clients.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>

#include "troupe/actors/cache_manager/radix_tree.hpp"
#include "troupe/actors/scheduler/scheduled_sequence.hpp"

namespace troupe::simulation {
namespace {

std::vector<token_id> followed_by(std::vector<token_id> tokens,
                                  const std::vector<sequence_output>& outputs) {
  for (const sequence_output& output : outputs) {
    tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
  }
  return tokens;
}

}  // namespace

clients::clients(dice& random, const scenario& shape, coverage& seen)
    : random_(random),
      shape_(shape),
      seen_(seen),
      source_(random, shape),
      requests_left_(shape.requests) {}

submit_sequences clients::next_request() {
  --requests_left_;
  submit_sequences request = source_.next();
  sequence_spec spec = request.spec;
  for (std::size_t sample = 0; sample < request.seeds.size(); ++sample) {
    const sequence_id id{request.first_id.value() + sample};
    spec.sampling.seed = request.seeds[sample];
    sequences_[id] = {.spec = spec, .expected = run_cold(id, spec, shape_.geometry.has_state())};
    ++open_;
  }
  return request;
}

void clients::on_refused(const std::vector<sequence_id>& ids) {
  ++seen_["refused requests"];
  for (const sequence_id id : ids) {
    open_ -= sequences_.at(id).is_open() ? 1 : 0;
    sequences_.erase(id);  // Any output for it now fails its look-up.
  }
}

std::optional<sequence_id> clients::drop_one() {
  std::int32_t skipped = open_ == 0 ? 0 : random_.below(open_);
  for (auto& [id, candidate] : sequences_) {
    if (candidate.is_open() && skipped-- == 0) {
      ++seen_[candidate.received == 0 ? "cancellations before output" : "cancellations in decode"];
      candidate.dropped = true;
      --open_;
      return id;
    }
  }
  return std::nullopt;
}

void clients::note(const step_plan& plan) {
  for (const sampled_token& sampled : plan.sampled) {
    ++sequences_.at(sampled.id).known;
    sequences_.at(sampled.id).generated.push_back(sampled.token);
    seen_["rejected drafts"] += sampled.rejected_drafts;
  }
  for (const arrival& arrived : plan.arrivals) {
    sequence& one = sequences_.at(arrived.id);
    one.generated = arrived.generated;
    one.known = one.prefill_tokens =
        static_cast<std::int32_t>(one.spec.prompt.size() + arrived.generated.size());
  }
}

void clients::owe_mask(sequence_id id) {
  if (sequences_.at(id).spec.masked) {
    owed_masks_.push_back(id);
  }
}

next_masks clients::pay_masks() {
  next_masks paid{.delay_us = random_.one_in(16) ? 2 * scheduling::most_mask_debt_us : 100};
  while (owes_masks() && (paid.masks.empty() || !random_.one_in(4))) {
    std::swap(owed_masks_[random_.below(std::ssize(owed_masks_))], owed_masks_.back());
    const sequence& one = sequences_.at(owed_masks_.back());
    paid.masks.push_back(
        fake_mask(owed_masks_.back(), std::ssize(one.spec.prompt), one.received, one.drafts));
    for (auto next = one.received; next < one.expected.size() && !random_.one_in(12); ++next) {
      const auto& tokens = one.expected[next].tokens;
      paid.masks.back().forced.push_back(tokens.empty() || random_.one_in(12) ? 0 : tokens.front());
    }
    owed_masks_.pop_back();
  }
  return paid;
}

void clients::on_restart() {
  ++seen_["restarts"];
  running_.clear();
  waiting_.clear();
  steps_starved_.clear();
}

void clients::check(const step_plan& plan, const step_planned& planned) {
  TROUPE_ENSURE(planned.too_long.empty());
  check_progress(plan, planned);
  check_fairness(plan, planned);
  seen_["steps that went on without a mask"] +=
      std::ranges::count(plan.departures, departure_reason::abandoned, &departure::reason);
  seen_["decodes without a page"] += std::ssize(planned.stalled);
  seen_["prompts that no more may pass"] += planned.passing_closed ? 1 : 0;
  for (const planned_span& share : planned.spans) {
    const sequence_spec& spec = sequences_.at(share.id).spec;
    TROUPE_ENSURE(share.position + share.length <=
                  std::ssize(spec.prompt) + std::max(spec.max_tokens - 1, 0));
  }
  for (const admission& admitted : planned.admissions) {
    sequence& reader = sequences_.at(admitted.id);
    TROUPE_ENSURE(admitted.cached_tokens <= admitted.matched_tokens);
    TROUPE_ENSURE(admitted.matched_tokens == 0 || !shape_.options.disable_radix_cache);
    TROUPE_ENSURE(std::min(admitted.host_tokens, admitted.disk_tokens) >= 0 &&
                  admitted.host_tokens + admitted.disk_tokens <= admitted.cached_tokens);
    seen_["hits on the host"] += admitted.host_tokens > 0 ? 1 : 0;
    seen_["hits on the disk"] += admitted.disk_tokens > 0 ? 1 : 0;
    if (std::exchange(reader.admitted, true) && admitted.cached_tokens > 0) {
      ++seen_[admitted.host_tokens > 0 ? "resumptions from the host"
                                       : "resumptions from the cache"];
    }
    if (admitted.cached_tokens % page_tokens != 0) {
      ++seen_["hits inside a page"];
    }
  }
}

/// A plan with candidates advances a token, unless the pool is full, they wait for a tier, or they
/// all wait for the prefix of a preempted sequence whose last step is still in flight.
void clients::check_progress(const step_plan& plan, const step_planned& planned) {
  for (const departure& leaving : plan.departures) {
    running_.erase(leaving.id);
  }
  if (planned.spans.empty() && !planned.pool_full()) {
    TROUPE_ENSURE(plan.decodes.empty());
    for (const sequence_id id : plan.prefills) {
      TROUPE_ENSURE(planned.fetching + planned.restoring > 0 ||
                    (!running_.empty() && !running_.contains(id)));
    }
  }
  for (const admission& admitted : planned.admissions) {
    running_.insert(admitted.id);
  }
}

/// A tenant that waits for a seat gets one soon, as long as some other has two.
void clients::check_fairness(const step_plan& plan, const step_planned& planned) {
  constexpr std::int32_t most_steps_starved = 48;
  const auto tenant_of = [&](sequence_id id) { return sequences_.at(id).spec.owner.tenant; };
  for (const departure& leaving : plan.departures) {
    waiting_.erase(leaving.id);
  }
  for (const arrival& arrived : plan.arrivals) {
    waiting_.insert(arrived.id);
  }
  std::erase_if(waiting_, [&](sequence_id id) { return running_.contains(id); });
  for (const sequence_id id : planned.no_room) {
    steps_starved_.erase(tenant_of(id));  // It was given a seat, and lacks memory.
  }
  if (planned.spans.empty()) {
    return;
  }

  std::map<std::string, std::int32_t> seats;
  for (const sequence_id id : running_) {
    ++seats[tenant_of(id)];
  }
  const bool is_uneven = seats.size() < running_.size();
  const bool is_full = std::ssize(running_) ==
                       std::min(shape_.options.max_running_requests, shape_.options.step_tokens());
  auto before = std::exchange(steps_starved_, {});
  for (const sequence_id id : waiting_) {
    if (const std::string tenant = tenant_of(id); is_full && is_uneven && !seats.contains(tenant)) {
      ++seen_["waits for another tenant's seat"];
      steps_starved_[tenant] = before[tenant] + 1;
      if (steps_starved_[tenant] > most_steps_starved) {
        throw std::runtime_error(fmt::format("tenant '{}' starves", tenant));
      }
    }
  }
}

void clients::check(const step_output& output) {
  // A cold run yields one token a step, so outputs are compared token by token.
  for (sequence_output one : output.sequences) {
    sequences_.at(one.id).drafts = one.drafts;
    if (one.tokens.size() > 1) {
      seen_["accepted drafts under masks"] += sequences_.at(one.id).spec.masked ? 1 : 0;
      seen_["accepted drafts"] += std::ssize(one.tokens) - 1;
      seen_["stops among drafts"] += one.end && one.end->stop_token ? 1 : 0;
    }
    while (one.tokens.size() > 1) {
      sequence_output first{.id = one.id, .tokens = {one.tokens.front()}};
      one.tokens.erase(one.tokens.begin());
      if (!one.scores.empty()) {
        first.scores = {one.scores.front()};
        one.scores.erase(one.scores.begin());
      }
      check(first);
    }
    check(one);
    if (!one.end) {
      owe_mask(one.id);
    }
  }
}

void clients::check(const sequence_output& output) {
  sequence& reader = sequences_.at(output.id);
  if (reader.received == reader.expected.size() ||
      !same_output(output, reader.expected[reader.received])) {
    throw std::runtime_error(
        fmt::format("output {} of sequence {} is not that of a cold run, after a hit of {}",
                    reader.received, output.id.value(), output.cache.cached_tokens));
  }
  if (reader.received++ == 0 && output.cache.matched_tokens > 0) {
    TROUPE_ENSURE(output.cache.matched_tokens <= most_shared_with(reader));
  }
  if (output.end) {
    open_ -= reader.dropped ? 0 : 1;
    seen_["failed sequences"] += output.end->reason == finish_reason::failed ? 1 : 0;
    source_.remember(followed_by(reader.spec.prompt, reader.expected));
  }
}

/// A hit on another tenant's tokens would leave the output as it is, so this bounds the hit.
std::int32_t clients::most_shared_with(const sequence& reader) const {
  std::int32_t most = 0;
  for (const auto& [id, other] : sequences_) {
    if (&other != &reader && other.spec.owner == reader.spec.owner) {
      for (const auto& outputs :
           {other.expected, std::vector{sequence_output{.tokens = other.generated}}}) {
        most = std::max(most, cache::common_length(reader.spec.prompt,
                                                   followed_by(other.spec.prompt, outputs)));
      }
    }
  }
  return most;
}

void clients::check(const engine_stats& stats) const {
  const cache_stats& cache = stats.cache;
  TROUPE_ENSURE(cache.pool_bytes == shape_.options.cache_memory);
  TROUPE_ENSURE(std::min({cache.free_bytes, cache.cached_bytes, cache.active_bytes}) >= 0);
  TROUPE_ENSURE(cache.free_bytes + cache.cached_bytes + cache.active_bytes == cache.pool_bytes);
  TROUPE_ENSURE(cache.free_bytes + cache.kv_bytes + cache.checkpoint_bytes +
                    cache.live_state_bytes ==
                cache.pool_bytes);
  TROUPE_ENSURE(stats.running <= shape_.options.max_running_requests);
  TROUPE_ENSURE(stats.running + stats.queued > 0 || stats.restarting || cache.active_bytes == 0);
  TROUPE_ENSURE(cache.host.used_bytes <= cache.host.capacity_bytes);
}

void clients::check_clean(const engine_stats& stats) {
  check(stats);
  TROUPE_ENSURE(stats.running == 0 && stats.queued == 0);
  TROUPE_ENSURE(stats.cache.free_bytes == stats.cache.pool_bytes);
  TROUPE_ENSURE(stats.cache.host.used_bytes == 0);
  TROUPE_ENSURE(stats.cache.host.transfers + stats.cache.disk.transfers == 0);
  seen_["failures of the disk"] += stats.cache.disk.failures;
  seen_["steps"] += stats.steps;
  seen_["preemptions"] += stats.preemptions;
  seen_["evicted pages"] += stats.cache.evicted_pages;
  seen_["evicted checkpoints"] += stats.cache.evicted_checkpoints;
  seen_["moved pages"] += stats.cache.moved_pages;
  seen_["moved states"] += stats.cache.moved_states;
}

}  // namespace troupe::simulation
