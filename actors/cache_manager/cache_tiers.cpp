#include "troupe/actors/cache_manager/cache_tiers.hpp"

#include <algorithm>

namespace troupe::cache {
namespace {

bool is_of_kind(const radix_node& node, checkpoint_kind kind) {
  return node.checkpoint && node.checkpoint->kind == kind;
}

/// One sequence's entry that is mostly state. Computing it again costs only a few times as much as
/// copying it, and may never be needed.
bool is_short(const radix_node& node, const cache_geometry& geometry) {
  return !is_of_kind(node, checkpoint_kind::shared) &&
         !is_of_kind(node, checkpoint_kind::suspended) &&
         2 * geometry.token_bytes * node.end() < geometry.state_bytes;
}

}  // namespace

cache_tiers::cache_tiers(mamba_radix_cache& pool, const tier_layout& layout,
                         block_announcer* host_announcer)
    : pool_(pool),
      host_(pool.places().geometry(), layout.host_bytes, host_announcer),
      jobs_(layout.ranks) {
  if (layout.has_disk) {
    disk_.emplace(host_, jobs_);
  }
  // A copy that starts only now holds up the step, which a waypoint or a spare entry is not worth,
  // nor a short one that has had its chance.
  pool_.before_eviction([this](radix_node& victim) {
    if (!pool_.ranking().is_spare(victim) && !is_of_kind(victim, checkpoint_kind::waypoint) &&
        !(victim.usage.offered_to_host && is_short(victim, host_.geometry()))) {
      back_up(victim);
    }
  });
}

std::optional<prefix_match> cache_tiers::match(sequence_id id, const cache_namespace& owner,
                                               std::span<const token_id> tokens,
                                               prefix_match in_pool) {
  const prefix_match on_host = host_.match(owner, tokens);
  const fetched_entry nothing;
  const fetched_entry* fetched =
      disk_ ? disk_->fetch(id, owner, tokens, std::max(in_pool.hit, on_host.hit)) : &nothing;
  if (fetched == nullptr) {
    return std::nullopt;
  }
  prefix_match best = in_pool;
  if (const std::int32_t hit = std::max(on_host.hit, fetched->entry.length);
      hit - in_pool.hit >= tokens_worth_fetching) {
    best = pool_.match_restored(owner, tokens.first(hit));
    best.disk_tokens = std::max(fetched->entry.length - std::max(fetched->known, in_pool.hit), 0);
    best.host_tokens = hit - in_pool.hit - best.disk_tokens;
  }
  if (host_.geometry().has_state()) {
    const prefix_match& longer = on_host.matched > in_pool.matched ? on_host : in_pool;
    best.matched = std::max(best.hit, longer.matched);
    best.dropped_tail = longer.dropped_tail;
  }
  return best;
}

std::optional<lease> cache_tiers::admit(sequence_id id, const cache_namespace& owner,
                                        std::span<const token_id> tokens, const prefix_match& match,
                                        bool is_shared) {
  const auto hit = tokens.first(match.hit);
  host_entry source;  // Held first, since the pool's victims evict entries from the host.
  if (match.restored_from) {
    const prefix_match on_host = host_.match(owner, hit);
    source = on_host.hit == match.hit ? host_.hold(on_host)
                                      : host_.share(disk_->fetch(id, owner, hit, 0)->entry);
  }
  auto held = pool_.admit(owner, tokens, match);
  if (!held) {
    host_.release(source);
    return std::nullopt;
  }
  const auto unknown = static_cast<std::int32_t>(tokens.size() - hit.size());
  const auto wanted = host_.note_hit(owner, hit, is_shared, !pool_.policy().is_near(unknown - 1));
  if (match.restored_from) {
    TROUPE_ENSURE(source.length == match.hit);
    const std::int32_t first_page = *match.restored_from / page_tokens;
    auto blocks = host_.blocks_of(source, first_page);
    const std::uint64_t job = jobs_.open(job_kind::load, std::move(source));
    pool_.places().copy_with_host(
        {.job = job, .direction = copy_direction::to_device, .blocks = std::move(blocks)},
        std::span(held->pages).first(pages_for(match.hit)).subspan(first_page), held->state);
    restores_[id] = {job, wanted};
    host_totals_.hit_tokens += match.host_tokens;
    disk_hit_tokens_ += match.disk_tokens;
  }
  if (disk_) {
    disk_->forget(id);
  }
  return held;
}

bool cache_tiers::finish_restore(sequence_id id, lease& held, std::span<const token_id> tokens,
                                 bool is_alone) {
  if (jobs_.is_open(restores_.at(id).job)) {
    if (!is_alone) {
      return false;
    }
    pool_.places().await_copy(restores_.at(id).job);
  }
  pool_.publish_restored(held, tokens, restores_.extract(id).mapped().kept);
  return true;
}

void cache_tiers::forget(sequence_id id) {
  restores_.erase(id);
  if (disk_) {
    disk_->forget(id);
  }
}

void cache_tiers::keep(const cache_namespace& owner, std::span<const token_id> tokens,
                       std::int32_t hit, bool is_idle) {
  if ((disk_ || is_idle) && ended_tokens_ < most_ended_tokens) {
    ended_.push_back({owner, {tokens.begin(), tokens.end()}, hit, is_idle});
    ended_tokens_ += tokens.size() + page_tokens;
    store_ended_sequences();
  }
}

void cache_tiers::store_ended_sequences() {
  while (!ended_.empty() && jobs_.open_copies() < most_copies_ahead) {
    store_entries_of(ended_.front());
    ended_tokens_ -= ended_.front().tokens.size() + page_tokens;
    ended_.pop_front();
  }
}

void cache_tiers::store_entries_of(const ended_sequence& ended) {
  const auto& [owner, tokens, hit, is_idle] = ended;
  std::int32_t last_written = hit;
  for (radix_node* node : pool_.resume_points(owner, tokens, hit)) {
    if (is_of_kind(*node, checkpoint_kind::superseded) ||
        is_of_kind(*node, checkpoint_kind::suspended)) {
      continue;
    }
    const bool is_minor = is_of_kind(*node, checkpoint_kind::waypoint);
    const bool is_near =
        last_written > 0 && node->end() > hit && pool_.policy().is_near(node->end() - last_written);
    if (disk_ && !is_near && !node->usage.offered_to_disk && disk_->takes_writes()) {
      if (store(*node, urgency::passing, true, is_minor) && !is_minor) {
        last_written = node->end();
      }
    } else if (is_idle) {
      store(*node, urgency::spare, false, is_minor);
    }
  }
}

void cache_tiers::discard(const cache_namespace& owner, std::span<const token_id> tokens) {
  host_.discard(owner, tokens);
  if (disk_) {
    disk_->erase(owner, tokens);
  }
}

void cache_tiers::work_ahead() {
  back_up_next_victims();
  store_ended_sequences();
  if (is_saving_ && !disk_->has_writes()) {
    is_saving_ = !(save_all(false) && save_all(true)) || disk_->has_writes();
  }
}

std::vector<disk_job> cache_tiers::take_disk_jobs() {
  return disk_ ? disk_->take_jobs() : std::vector<disk_job>{};
}

void cache_tiers::on_report(const tier_report& report) {
  if (report.folder) {
    disk_.value().on_counted(*report.folder);
  }
  auto job = report.job == 0 ? std::nullopt : jobs_.on_report(report);
  if (!job) {
    return;
  }
  if (job->kind == job_kind::store) {
    host_totals_.written_bytes += job->bytes;
  } else if (job->kind == job_kind::load) {
    host_totals_.read_bytes += job->bytes;
    has_news_ = true;
  }
  if (disk_) {
    disk_->on_finished(std::move(*job));
  } else {
    host_.release(job->held);
  }
}

void cache_tiers::on_tick() {
  if (disk_) {
    disk_->on_tick();
  }
}

bool cache_tiers::take_news() {
  const bool from_disk = disk_ && disk_->take_news();
  return std::exchange(has_news_, false) || from_disk;
}

void cache_tiers::start_flush() {
  ended_.clear();
  ended_tokens_ = 0;
  host_.flush();
  if (disk_) {
    disk_->clear();
  }
  last_before_flush_ = jobs_.last_number();
}

void cache_tiers::add_stats(cache_stats& stats) const {
  stats.host = host_totals_;
  stats.host.capacity_bytes = host_.capacity();
  stats.host.used_bytes = host_.used_bytes();
  stats.disk = disk_ ? disk_->stats() : tier_stats{};
  stats.disk.hit_tokens = disk_hit_tokens_;
  for (const auto& [number, job] : jobs_.all()) {
    ++(job.is_copy() ? stats.host : stats.disk).transfers;
  }
}

void cache_tiers::audit() const {
  auto entries = disk_ ? disk_->held_entries() : std::vector<const host_entry*>{};
  for (const auto& [number, job] : jobs_.all()) {
    entries.push_back(&job.held);
  }
  host_.audit(entries);
}

/// Copies what the host lacks of a node of the pool. Whatever reads the copy is ordered after it,
/// so the entry is filed at once. Returns false if there was no room.
bool cache_tiers::store(radix_node& node, urgency why, bool writes, bool is_minor) {
  if (node.end() < tokens_worth_fetching) {
    return true;
  }
  const cache_namespace& owner = radix_tree::owner_of(node);
  auto tokens = radix_tree::tokens_to(node);
  checkpoint like = node.checkpoint.value_or(checkpoint{});
  host_entry entry;
  if (const prefix_match present = host_.match(owner, tokens); present.hit == node.end()) {
    entry = host_.hold(present);
  } else {
    const double ceiling = why == urgency::spare ? host_cache::no_worth
                           : writes
                               ? eviction_ranking::any_worth
                               : host_.ranking().ceiling_for({node.end(), like.kind, node.end()});
    auto room = host_.reserve(owner, tokens, ceiling);
    if (!room) {
      return false;
    }
    entry = std::move(room->entry);
    const auto pages = radix_tree::pages_to(node);
    pool_.places().copy_with_host({.job = jobs_.open(job_kind::store, host_.share(entry)),
                                   .direction = copy_direction::to_host,
                                   .blocks = host_.blocks_of(entry, room->first_empty)},
                                  std::span(pages).subspan(room->first_empty),
                                  node.checkpoint ? std::optional(like.state) : std::nullopt);
  }
  if (why == urgency::passing && like.kind != checkpoint_kind::shared) {
    like.kind = checkpoint_kind::superseded;
  }
  node.usage.offered_to_disk |= writes;
  host_.file(owner, tokens, entry, like, node.usage.returns).usage.offered_to_disk =
      node.usage.offered_to_disk;
  if (writes) {
    disk_->write(owner, std::move(tokens), std::move(entry), is_minor);
  } else {
    host_.release(entry);
  }
  return true;
}

/// It is also the second chance of an entry that the disk was too busy for.
void cache_tiers::back_up(radix_node& node) {
  const bool writes = disk_ && !node.usage.offered_to_disk && disk_->takes_writes() &&
                      !is_of_kind(node, checkpoint_kind::suspended);
  store(node, urgency::needed, writes, is_of_kind(node, checkpoint_kind::waypoint));
  node.usage.offered_to_host = true;
}

/// Keeps a part of the pool ready for use: free, or with a copy on the host. If the copies fall
/// behind, eviction would catch up with them and steps would wait, so short entries then get none.
void cache_tiers::back_up_next_victims() {
  const translator& places = pool_.places();
  const cache_geometry& geometry = host_.geometry();
  const std::int64_t ready_bytes = std::min(places.capacity() / 8, host_.capacity() / 4);
  const auto is_behind = [&] {
    const std::int64_t copies = jobs_.open_copies();
    return copies >= fewest_copies_behind && copies * geometry.state_bytes > ready_bytes / 3;
  };
  std::int64_t lacking = ready_bytes - places.free_bytes();
  std::int32_t entries_left = most_entries_ahead;
  pool_.ranking().visit_from_floor([&](radix_node& node) {
    if (lacking <= 0 || entries_left-- == 0) {
      return false;
    }
    if (!node.usage.offered_to_host && (node.checkpoint || !geometry.has_state())) {
      if (is_short(node, geometry) && is_behind()) {
        node.usage.offered_to_host = true;
      } else {
        back_up(node);
      }
    }
    lacking -= geometry.state_bytes + node.size() * geometry.token_bytes;
    return true;
  });
}

/// Returns whether all the minor entries, or all the others, have been ordered. The host's come
/// first, since the pool's may evict them on their way.
bool cache_tiers::save_all(bool minor) {
  bool is_complete = true;
  const auto is_near_a_saved_entry = [&](const radix_node& node) {
    const radix_node* above = node.parent;
    for (; above != nullptr && pool_.policy().is_near(node.end() - above->end());
         above = above->parent) {
      if (above->usage.offered_to_disk) {
        return true;
      }
    }
    return false;
  };
  const auto visit = [&](const eviction_ranking& ranking, const auto& save) {
    ranking.visit_from_top([&](radix_node& node) {
      if (node.usage.offered_to_disk || (host_.geometry().has_state() && !node.checkpoint) ||
          (ranking.is_spare(node) || is_of_kind(node, checkpoint_kind::waypoint) ||
           is_near_a_saved_entry(node)) != minor) {
        return true;
      }
      // With nothing in flight, waiting would not bring more room.
      const bool may_wait = !jobs_.all().empty();
      is_complete = ((disk_->takes_writes() || !may_wait) && save(node)) || !may_wait;
      node.usage.offered_to_disk = is_complete;
      return is_complete;
    });
  };
  visit(host_.ranking(), [&](radix_node& node) {
    disk_->write(radix_tree::owner_of(node), radix_tree::tokens_to(node),
                 host_.hold({.hit = node.end(), .node = &node}), minor);
    return true;
  });
  if (is_complete) {
    visit(pool_.ranking(),
          [&](radix_node& node) { return store(node, urgency::passing, true, minor); });
  }
  return is_complete;
}

}  // namespace troupe::cache
