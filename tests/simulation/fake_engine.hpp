// The real scheduler and cache around the fake worker, without actors, for tests of their policies.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "troupe/actors/cache_manager/batch_builder.hpp"
#include "troupe/actors/scheduler/scheduler.hpp"
#include "troupe/tests/simulation/fake_worker.hpp"

namespace troupe::simulation {

/// `length` tokens that differ from those of every other `topic` at each position.
std::vector<token_id> text(std::int32_t topic, std::int32_t length);
std::vector<token_id> join(std::vector<token_id> first, const std::vector<token_id>& second);

struct reply {
  std::int64_t prompt_tokens = 0;
  std::vector<token_id> tokens;
  cache_usage cache;
  std::optional<generation_end> end;
  std::int64_t first_step = 0;   ///< The number of steps that had run by its first output.
  std::vector<token_id> drafts;  ///< Of its last output.
};

/// Keeps two steps in flight and audits the cache after every plan. It throws if an output is not
/// that of a cold run, so every test checks that too.
class fake_engine {
public:
  /// `options.cache_memory` must be set. The model has a draft head if they ask for one.
  fake_engine(cache_geometry geometry, const engine_options& options);

  /// Returns the first sample's id. Their seeds count up from the spec's.
  sequence_id submit(sequence_spec spec, std::size_t samples = 1);
  void drop(sequence_id id);
  /// Pays the masks that are owed, and plans what can be.
  void plan();
  /// Runs the oldest batch. Returns false if there was none, or it lacks its masks.
  bool step();
  /// The worker dies with its batches, and a new one starts with an empty cache.
  void crash();
  /// The same, and the new pool has this size.
  void crash(std::int64_t pool_bytes);
  /// From now on the worker dies on every batch in which that sequence reaches `position`.
  void poison(sequence_id id, std::int32_t position);
  /// Masks come at once, but for this sequence's from now on.
  void hold_masks_of(sequence_id id) { held_ = id; }
  void release_masks() { held_.reset(); }
  void tick() { scheduler_.on_patience_tick(); }
  void drain();
  const reply& run(sequence_spec spec);
  /// Runs a prompt for one token, and returns its hit.
  std::int32_t hit(std::vector<token_id> prompt, std::vector<std::int32_t> boundaries = {});
  void flush();
  /// As before a clean stop.
  void save();
  /// The tiers' jobs run at once, but for those that a fence waits for, unless they are held.
  void hold_tier_jobs(bool held) { holds_tier_jobs_ = held; }
  void tick_disk() { builder_->tiers()->on_tick(); }
  fake_disk& disk() { return disk_; }
  /// The fences at which a step had to wait.
  std::int64_t stalls() const { return worker_->stalls(); }
  const std::vector<host_copy>& copies() { return worker_->tiers().copies_run(); }
  const std::vector<cache_event>& events() const { return events_; }

  const reply& reply_to(sequence_id id) const { return replies_.at(id); }
  engine_stats stats() const;
  std::int32_t crashes() const { return crashes_; }
  /// The batches that have run, and the device time of each.
  const std::vector<batch>& batches() const { return batches_; }
  const std::vector<std::int64_t>& step_us() const { return step_us_; }

private:
  void size_pool(cache_geometry geometry);
  void start_worker();
  bool run_tier_jobs();
  void collect_output();
  void pay_masks();
  void pass_on_masks();

  bool holds_poison(const batch& work) const;

  engine_options options_;
  pool_opened pool_;
  std::optional<std::pair<sequence_id, std::int32_t>> poison_;
  std::int32_t crashes_ = 0;
  scheduling::scheduler scheduler_;
  std::optional<cache::batch_builder> builder_;
  fake_disk disk_;
  bool holds_tier_jobs_ = false;
  std::vector<cache_event> events_;
  std::optional<fake_worker> worker_;
  std::deque<batch> in_flight_;
  std::vector<batch> batches_;
  std::vector<std::int64_t> step_us_;
  std::map<sequence_id, std::deque<sequence_output>> expected_;
  std::map<sequence_id, reply> replies_;
  std::set<sequence_id> masked_;
  std::vector<sequence_id> owed_masks_;
  std::optional<sequence_id> held_;
  std::map<std::uint64_t, std::vector<token_mask>> masks_;  ///< By step.
};

}  // namespace troupe::simulation
