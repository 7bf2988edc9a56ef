#include "troupe/actors/cache_manager/batch_builder.hpp"

#include <algorithm>
#include <cmath>

namespace troupe::cache {
namespace {

/// A sequence waits for another to compute their common prefix if that saves it this many tokens.
constexpr std::int32_t tokens_worth_waiting_for = 32;
/// A seat with penalties is set up with a copy of its prompt. This bounds those of one batch.
constexpr std::int64_t max_history_tokens = 1 << 20;

}  // namespace

batch_builder::batch_builder(const engine_options& options, const pool_opened& pool,
                             pool_identity identity, const cache_stats& earlier)
    : device_announcer_(cache_medium::device, pool.worker.geometry, identity.translator.value(),
                        events_),
      host_announcer_(cache_medium::host, pool.worker.geometry, identity.translator.value(),
                      events_),
      announces_(options.on_cache_events != nullptr),
      cache_(pool.worker.geometry, pool.pool_bytes, !options.disable_radix_cache,
             announces_ ? &device_announcer_ : nullptr),
      geometry_(pool.worker.geometry),
      pool_bytes_(pool.pool_bytes),
      identity_(identity),
      max_sequence_tokens_(pool.max_sequence_tokens),
      has_draft_head_(pool.worker.has_draft_head),
      totals_(earlier) {
  for (std::int32_t seat = std::min(options.max_running_requests, options.step_tokens()) - 1;
       seat >= 0; --seat) {
    free_seats_.emplace_back(seat);
  }
  if (pool.host_bytes > 0) {
    tiers_.emplace(cache_,
                   tier_layout{pool.host_bytes, !options.cache_dir.empty(), options.tp_size},
                   announces_ ? &host_announcer_ : nullptr);
  }
  events_.assign(announces_ ? 1 : 0, {.what = cache_event::kind::cleared});
}

built_step batch_builder::build(step_plan plan) {
  pending_step step{.planned = {.step = plan.step, .has_draft_head = has_draft_head_},
                    .tokens_left = plan.token_budget};
  for (const sampled_token& sampled : plan.sampled) {
    tracked_sequence& sequence = find(sampled.id);
    sequence.generated.push_back(sampled.token);
    sequence.computed -= sampled.rejected_drafts;
  }
  for (const departure& leaving : plan.departures) {
    depart(leaving, sequences_.size() == 1 && plan.arrivals.empty());
  }
  for (arrival& arrived : plan.arrivals) {
    arrive(std::move(arrived), step.planned);
  }

  // Checkpoints come last, so that they take no room that a sequence needs.
  add_decodes(plan, step);
  add_prefills(plan, step);
  step.planned.state_tokens = static_cast<std::int32_t>(cache_.policy().state_tokens());
  step.planned.can_suspend =
      cache_.reuses() && cache_.unheld_bytes() - suspended_bytes_ >= pool_bytes_ / 4;
  if (step.spans.empty()) {
    return {.planned = std::move(step.planned)};
  }
  reserve_checkpoints(step);

  batch work{.identity = identity_,
             .serial = batches_++,
             .step = plan.step,
             .seats = std::move(step.seats)};
  work.sequences.reserve(step.spans.size());
  step.planned.spans.reserve(step.spans.size());
  for (const pending_span& part : step.spans) {
    work.sequences.push_back(translate(part));
    step.planned.spans.push_back({part.sequence->id, part.sequence->computed, part.length});
  }
  work.transfers = cache_.places().take_transfers();  // Translating may have added fences.
  work.disk_jobs = tiers_ ? tiers_->take_disk_jobs() : std::vector<disk_job>{};
  for (const pending_span& part : step.spans) {
    publish(part);
  }
  return {std::move(step.planned), std::move(work)};
}

std::optional<batch> batch_builder::take_tier_work() {
  if (!tiers_) {
    return std::nullopt;
  }
  tiers_->work_ahead();
  batch work{.identity = identity_,
             .transfers = cache_.places().take_transfers(),
             .disk_jobs = tiers_->take_disk_jobs()};
  if (work.transfers.empty() && work.disk_jobs.empty()) {
    return std::nullopt;
  }
  work.serial = batches_++;
  return work;
}

void batch_builder::flush() {
  audit();
  cache_.flush();
  if (tiers_) {
    tiers_->start_flush();
  }
  events_.assign(announces_ ? 1 : 0, {.what = cache_event::kind::cleared});
}

cache_stats batch_builder::stats() const {
  cache_stats stats = cache_.stats();
  for (const auto total :
       {&cache_stats::lookups, &cache_stats::hits, &cache_stats::lookup_tokens,
        &cache_stats::hit_tokens, &cache_stats::tokens_without_checkpoint,
        &cache_stats::checkpoints_taken, &cache_stats::evicted_pages,
        &cache_stats::evicted_checkpoints, &cache_stats::moved_pages, &cache_stats::moved_states}) {
    stats.*total += totals_.*total;
  }
  if (tiers_) {
    tiers_->add_stats(stats);
  }
  for (const auto total : {&tier_stats::hit_tokens, &tier_stats::written_bytes,
                           &tier_stats::read_bytes, &tier_stats::failures}) {
    stats.host.*total += totals_.host.*total;
    stats.disk.*total += totals_.disk.*total;
  }
  return stats;
}

void batch_builder::audit() const {
  std::vector<const lease*> leases;
  leases.reserve(running_.size());
  for (const tracked_sequence* sequence : running_) {
    leases.push_back(&sequence->held);
  }
  cache_.audit(leases);
  if (tiers_) {
    tiers_->audit();
  }
}

tracked_sequence& batch_builder::find(sequence_id id) {
  const auto found = sequences_.find(id);
  TROUPE_ENSURE(found != sequences_.end());
  return found->second;
}

std::span<const token_id> batch_builder::first(const tracked_sequence& sequence,
                                               std::int32_t count) {
  if (count <= sequence.prompt_tokens) {
    return std::span(sequence.spec->prompt).first(count);
  }
  joined_ = sequence.copy(0, count);
  return joined_;
}

void batch_builder::depart(const departure& leaving, bool is_last) {
  tracked_sequence& sequence = find(leaving.id);
  if (sequence.running) {
    const bool is_sound =
        leaving.reason == departure_reason::ended || leaving.reason == departure_reason::preempted;
    const std::int32_t valid = is_sound && !sequence.restoring ? sequence.computed : 0;
    const std::int32_t hit = sequence.held.hit;
    cache_.release(std::move(sequence.held), first(sequence, valid), leaving.reason);
    if (tiers_ && leaving.reason == departure_reason::ended) {
      tiers_->keep(sequence.spec->owner, first(sequence, valid), hit, is_last);
    } else if (tiers_ && leaving.reason == departure_reason::failed) {
      tiers_->discard(sequence.spec->owner, first(sequence, sequence.known()));
    }
    free_seats_.push_back(sequence.seat);
    std::erase(running_, &sequence);
    promised_tokens_ -= sequence.spec->max_tokens + page_tokens;
    if (leaving.reason == departure_reason::ended) {
      replies_.record(sequence);
    }
  } else if (sequence.resumed) {
    suspended_bytes_ -= bytes_for(sequence.prefill_tokens);
  }
  if (tiers_) {
    tiers_->forget(leaving.id);
  }
  sequences_.erase(leaving.id);
}

void batch_builder::arrive(arrival&& arrived, step_planned& planned) {
  const sequence_id id = arrived.id;
  const auto [entry, is_new] = sequences_.try_emplace(id, std::move(arrived));
  TROUPE_ENSURE(is_new);
  const tracked_sequence& sequence = entry->second;
  suspended_bytes_ += sequence.resumed ? bytes_for(sequence.prefill_tokens) : 0;
  if (sequence.spec->max_tokens > max_sequence_tokens_ - sequence.prompt_tokens) {
    planned.too_long.push_back(id);
    return;
  }
  const auto tokens = first(sequence, sequence.reusable());
  const prefix_match match = cache_.match(sequence.spec->owner, tokens);
  cache_.expect(match);
  const std::int32_t on_host = tiers_ ? tiers_->host_hit(sequence.spec->owner, tokens) : 0;
  planned.expected_hits.push_back({id, std::max(match.hit, on_host)});
}

void batch_builder::add_decodes(const step_plan& plan, pending_step& step) {
  step.spans.reserve(plan.decodes.size());
  // Drafts get the tokens that are left once every decode has its own.
  step.tokens_left -= static_cast<std::int32_t>(plan.decodes.size());
  for (const auto& [id, drafts] : plan.decodes) {
    tracked_sequence& sequence = find(id);
    TROUPE_ENSURE(sequence.running && sequence.computed >= sequence.prefill_tokens);
    if (!cache_.grow(sequence.held, sequence.computed + 1)) {
      step.planned.stalled.push_back(id);
      ++step.tokens_left;
      continue;
    }
    std::int32_t taken = 0;
    while (taken < std::ssize(drafts) && step.tokens_left > 0 &&
           sequence.computed + taken + 2 < sequence.prompt_tokens + sequence.spec->max_tokens &&
           cache_.grow(sequence.held, sequence.computed + taken + 2)) {
      ++taken;
      --step.tokens_left;
    }
    step.spans.push_back(
        {.sequence = &sequence, .length = 1 + taken, .drafts = std::span(drafts).first(taken)});
  }
}

void batch_builder::add_prefills(const step_plan& plan, pending_step& step) {
  double work_left = plan.work_budget.value_or(std::numeric_limits<double>::infinity());
  for (const sequence_id id : plan.prefills) {
    if (step.tokens_left == 0 || work_left <= 0) {
      return;
    }
    tracked_sequence& sequence = find(id);
    if ((!sequence.running && !admit(sequence, step)) ||
        (sequence.restoring && !finish_restore(sequence, step))) {
      continue;
    }
    const std::int32_t wanted =
        std::min(sequence.prefill_tokens - sequence.computed, step.tokens_left);
    const double each = token_work(sequence.computed);
    const auto length =
        static_cast<std::int32_t>(std::min<double>(wanted, std::ceil(work_left / each)));
    TROUPE_ENSURE(length > 0);
    step.spans.push_back({.sequence = &sequence, .length = length});
    step.tokens_left -= length;
    work_left -= length * each;
  }
}

bool batch_builder::admit(tracked_sequence& sequence, pending_step& step) {
  const sequence_spec& spec = *sequence.spec;
  if (free_seats_.empty() || !step.planned.stalled.empty() || step.planned.passing_closed ||
      step.history_tokens >= max_history_tokens ||
      spec.max_tokens > max_sequence_tokens_ - sequence.prompt_tokens ||
      still_awaits_prefix(sequence)) {
    return false;
  }
  const auto found = look_up(sequence);
  if (!found) {
    ++step.planned.fetching;
    return false;
  }
  const prefix_match& match = *found;
  if (cache_.reuses() && finds_leader(sequence, match.hit)) {
    return false;
  }
  std::optional<lease> held;
  if (has_room(sequence, match, step)) {
    const auto tokens = first(sequence, sequence.prefill_tokens);
    const bool is_shared =
        std::ranges::count(spec.boundaries, match.hit) > 0 && match.hit != spec.boundaries.back();
    held = tiers_ ? tiers_->admit(sequence.id, spec.owner, tokens, match, is_shared)
                  : cache_.admit(spec.owner, tokens, match);
  }
  if (!held) {
    step.planned.no_room.push_back(sequence.id);
    return false;
  }

  sequence.running = true;
  sequence.passed = !step.planned.no_room.empty();
  sequence.held = std::move(*held);
  sequence.seat = free_seats_.back();
  free_seats_.pop_back();
  sequence.computed = match.hit;
  if (cache_.takes_checkpoints()) {
    sequence.wishes = cache_.policy().plan(
        checkpoint_policy::hints(sequence.prompt_tokens, spec.boundaries, sequence.is_warm_up()),
        match, sequence.prefill_tokens);
  }
  running_.push_back(&sequence);
  promised_tokens_ += spec.max_tokens + page_tokens;
  suspended_bytes_ -= sequence.resumed ? bytes_for(sequence.prefill_tokens) : 0;
  if (step.forecast) {
    step.forecast->add(outlook_of(sequence, cache_.own_bytes(sequence.held)));
  }
  sequence.restoring = match.restored_from.has_value();
  if (!sequence.restoring) {
    set_up_seat(sequence, step);
  }
  step.planned.admissions.push_back({sequence.id, match.hit, match.matched, sequence.passed,
                                     match.host_tokens, match.disk_tokens});
  count_lookup(sequence, match);
  return true;
}

/// Unset while the sequence waits for the disk, or for pages that another is restoring.
std::optional<prefix_match> batch_builder::look_up(const tracked_sequence& sequence) {
  const cache_namespace& owner = sequence.spec->owner;
  const auto tokens = first(sequence, sequence.reusable());
  const prefix_match in_pool = cache_.match(owner, tokens);
  const auto best = tiers_ ? tiers_->match(sequence.id, owner, tokens, in_pool) : in_pool;
  return best && best->restored_from && shares_a_restore(sequence, *best) ? std::nullopt : best;
}

bool batch_builder::shares_a_restore(const tracked_sequence& sequence,
                                     const prefix_match& match) const {
  return std::ranges::any_of(running_, [&](const tracked_sequence* other) {
    return other->restoring && other->spec->owner == sequence.spec->owner &&
           std::min({common_length(other->spec->prompt, sequence.spec->prompt), other->computed,
                     match.hit}) >= match.resident() + page_tokens;
  });
}

bool batch_builder::finish_restore(tracked_sequence& sequence, pending_step& step) {
  if (step.history_tokens >= max_history_tokens ||
      !tiers_->finish_restore(sequence.id, sequence.held, first(sequence, sequence.computed),
                              sequences_.size() == 1)) {
    ++step.planned.restoring;
    return false;
  }
  sequence.restoring = false;
  set_up_seat(sequence, step);
  return true;
}

void batch_builder::set_up_seat(const tracked_sequence& sequence, pending_step& step) {
  step.seats.push_back(sequence.set_up_seat());
  step.history_tokens += std::ssize(step.seats.back().history);
}

/// Others may pass the first candidate that has no room, until it lacks only what they have taken.
bool batch_builder::has_room(const tracked_sequence& sequence, const prefix_match& match,
                             pending_step& step) {
  const std::int64_t unheld_bytes = cache_.unheld_bytes();
  const std::int64_t rivals =
      std::min(std::ssize(sequences_) - std::ssize(running_), std::ssize(free_seats_));
  const std::int64_t most_bytes = bytes_for(sequence.prompt_tokens + sequence.spec->max_tokens);
  if (promised_tokens_ * geometry_.token_bytes + rivals * most_bytes <= unheld_bytes) {
    return true;
  }
  if (!step.forecast) {
    step.forecast.emplace(geometry_, pool_bytes_);
    for (const tracked_sequence* other : running_) {
      step.forecast->add(outlook_of(*other, cache_.own_bytes(other->held)));
    }
  }
  const outlook newcomer =
      outlook_of(sequence, cache_.bytes_to_admit(match, sequence.prefill_tokens));
  if (step.forecast->has_room(newcomer, unheld_bytes, rivals)) {
    return true;
  }
  step.planned.passing_closed =
      step.planned.no_room.empty() &&
      step.forecast->has_room_without_passers(newcomer, unheld_bytes, rivals);
  return false;
}

outlook batch_builder::outlook_of(const tracked_sequence& sequence, std::int64_t own_bytes) const {
  const std::int32_t steps = replies_.remaining(sequence);
  const auto pages = std::max<std::int32_t>(pages_for(sequence.prefill_tokens),
                                            static_cast<std::int32_t>(sequence.held.pages.size()));
  return {.steps = steps,
          .spare_tokens = pages * page_tokens - sequence.known(),
          .own_bytes = own_bytes,
          .passed = sequence.passed,
          .is_guess = std::ssize(sequence.generated) + steps < sequence.spec->max_tokens &&
                      !sequence.spec->stop_tokens.empty(),
          .ends_at_limit = std::ssize(sequence.generated) + steps == sequence.spec->max_tokens};
}

std::int64_t batch_builder::bytes_for(std::int32_t tokens) const {
  return mamba_radix_cache::pool_bytes_for(geometry_, tokens);
}

bool batch_builder::still_awaits_prefix(const tracked_sequence& sequence) const {
  const auto leader = sequences_.find(sequence.awaited.leader);
  return leader != sequences_.end() && leader->second.running &&
         leader->second.computed < sequence.awaited.length;
}

/// Looks for a leader: a running sequence that is about to compute a prefix of this one. The leader
/// is asked for a checkpoint where their prompts differ, and this sequence waits to hit it.
bool batch_builder::finds_leader(tracked_sequence& sequence, std::int32_t hit) {
  const auto wanted = first(sequence, sequence.reusable());
  const auto unknown = wanted.subspan(hit);
  if (unknown.empty()) {
    return false;
  }
  tracked_sequence* best = nullptr;
  std::int32_t best_length =
      std::min(hit + tokens_worth_waiting_for, static_cast<std::int32_t>(wanted.size())) - 1;
  for (tracked_sequence* other : running_) {
    if (other->prompt_tokens <= std::max(best_length, other->computed)) {
      continue;
    }
    // Prompts usually differ soon after the hit, so the tokens before it are compared last.
    const std::span theirs(other->spec->prompt);
    const std::int32_t length = hit + common_length(unknown, theirs.subspan(hit));
    if (length > std::max(best_length, other->computed) &&
        other->spec->owner == sequence.spec->owner &&
        common_length(wanted.first(hit), theirs) == hit) {
      best = other;
      best_length = length;
    }
  }
  if (best == nullptr) {
    return false;
  }
  if (cache_.takes_checkpoints()) {
    best->share_at(best_length, std::min(tokens_worth_waiting_for, best_length - hit) - 1);
  }
  sequence.awaited = awaited_prefix{best->id, best_length};
  return true;
}

void batch_builder::count_lookup(const tracked_sequence& sequence, const prefix_match& match) {
  if (sequence.resumed) {
    return;
  }
  ++totals_.lookups;
  totals_.hits += match.hit > 0 ? 1 : 0;
  totals_.lookup_tokens += sequence.prefill_tokens;
  totals_.hit_tokens += match.hit;
  totals_.tokens_without_checkpoint += match.matched - match.hit;
}

/// Reserves the checkpoints that fall within this step. Waypoints and near-duplicates come last.
void batch_builder::reserve_checkpoints(pending_step& step) {
  std::int32_t room = max_batch_checkpoints;
  const auto is_minor = [&](const checkpoint_wish& wish) {
    return wish.kind == checkpoint_kind::waypoint || cache_.policy().is_near(wish);
  };
  for (const bool minor : {false, true}) {
    for (pending_span& part : step.spans) {
      for (const checkpoint_wish& wish : part.sequence->wishes) {
        if (room == 0 || wish.length > part.end() || is_minor(wish) != minor) {
          continue;
        }
        if (const auto reserved = cache_.reserve(wish)) {
          part.checkpoints.push_back(*reserved);
          --room;
        }
      }
    }
  }
  for (pending_span& part : step.spans) {
    std::sort(part.checkpoints.begin(), part.checkpoints.end(),
              [](const auto& a, const auto& b) { return a.wish.length < b.wish.length; });
  }
}

batch_sequence batch_builder::translate(const pending_span& part) {
  translator& places = cache_.places();
  const lease& held = part.sequence->held;
  batch_sequence translated = part.sequence->next_share(part.length, part.drafts);
  translated.pages.reserve(pages_for(part.end()));
  for (const virtual_page page : std::span(held.pages).first(pages_for(part.end()))) {
    translated.pages.push_back(places.translate(page));
  }
  if (held.state) {
    translated.state = places.translate(*held.state);
  }
  for (const reserved_checkpoint& reserved : part.checkpoints) {
    translated.checkpoints.push_back({reserved.wish.length, places.translate(reserved.state)});
  }
  return translated;
}

/// Generated tokens are published when their sequence departs. By then they are all known, and
/// `computed` counts no rejected draft.
void batch_builder::publish(const pending_span& part) {
  tracked_sequence& sequence = *part.sequence;
  sequence.computed = part.end();
  if (sequence.computed > sequence.prefill_tokens) {
    return;
  }
  const auto tokens = first(sequence, sequence.computed);
  for (const reserved_checkpoint& written : part.checkpoints) {
    cache_.publish(sequence.held, tokens, written);
  }
  cache_.publish(sequence.held, tokens);
  std::erase_if(sequence.wishes,
                [&](const auto& wish) { return wish.length <= sequence.computed; });
}

}  // namespace troupe::cache
