// Turns the scheduler's plans into batches. All of the cache manager but its mailbox.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "troupe/actors/cache_manager/block_announcer.hpp"
#include "troupe/actors/cache_manager/cache_tiers.hpp"
#include "troupe/actors/cache_manager/growth_forecast.hpp"
#include "troupe/config/engine_options.hpp"

namespace troupe::cache {

struct built_step {
  step_planned planned;
  std::optional<troupe::batch> batch;  ///< Set if there are spans. It must reach every worker.
};

class batch_builder {
public:
  /// The totals go on from those of `earlier`, the pool before a restart.
  batch_builder(const engine_options& options, const pool_opened& pool, pool_identity identity,
                const cache_stats& earlier = {});

  built_step build(step_plan plan);
  /// Null without a host tier.
  cache_tiers* tiers() { return tiers_ ? &*tiers_ : nullptr; }
  /// Call it after every plan, and after anything else that the tiers were told. It gives their
  /// work that no step carries, as a batch for every worker.
  std::optional<batch> take_tier_work();
  /// What the cache has gained and lost since the last call, if the options ask for events.
  std::vector<cache_event> take_events() { return std::exchange(events_, {}); }
  /// No sequence may be running. The slower tiers take until `cache_tiers::is_flushing` is false.
  void flush();
  cache_stats stats() const;
  /// Throws if the books do not balance. Takes time in proportion to the cache.
  void audit() const;

private:
  /// One sequence's part of the step being built.
  struct pending_span {
    tracked_sequence* sequence = nullptr;
    std::int32_t length = 0;
    std::vector<reserved_checkpoint> checkpoints;
    std::span<const token_id> drafts;  ///< The last of its `length` positions.

    std::int32_t end() const { return sequence->computed + length; }
  };

  /// The step being built. It names entries by virtual id, because allocations may yet move them.
  struct pending_step {
    step_planned planned;
    std::vector<pending_span> spans;
    std::vector<seat_setup> seats;
    std::int32_t tokens_left = 0;
    std::int64_t history_tokens = 0;          ///< In `seats`.
    std::optional<growth_forecast> forecast;  ///< Made when an admission needs it.
  };

  tracked_sequence& find(sequence_id id);
  /// The sequence's first `count` tokens in one piece. Good until the next call.
  std::span<const token_id> first(const tracked_sequence& sequence, std::int32_t count);
  void depart(const departure& leaving, bool is_last);
  void arrive(arrival&& arrived, step_planned& planned);

  void add_decodes(const step_plan& plan, pending_step& step);
  void add_prefills(const step_plan& plan, pending_step& step);
  bool admit(tracked_sequence& sequence, pending_step& step);
  std::optional<prefix_match> look_up(const tracked_sequence& sequence);
  bool shares_a_restore(const tracked_sequence& sequence, const prefix_match& match) const;
  bool finish_restore(tracked_sequence& sequence, pending_step& step);
  static void set_up_seat(const tracked_sequence& sequence, pending_step& step);
  bool has_room(const tracked_sequence& sequence, const prefix_match& match, pending_step& step);
  outlook outlook_of(const tracked_sequence& sequence, std::int64_t own_bytes) const;
  std::int64_t bytes_for(std::int32_t tokens) const;
  bool still_awaits_prefix(const tracked_sequence& sequence) const;
  bool finds_leader(tracked_sequence& sequence, std::int32_t hit);
  void count_lookup(const tracked_sequence& sequence, const prefix_match& match);
  void reserve_checkpoints(pending_step& step);

  batch_sequence translate(const pending_span& part);
  void publish(const pending_span& part);

  std::vector<cache_event> events_;
  block_announcer device_announcer_;
  block_announcer host_announcer_;
  bool announces_;
  mamba_radix_cache cache_;
  std::optional<cache_tiers> tiers_;
  cache_geometry geometry_;
  std::int64_t pool_bytes_;
  pool_identity identity_;
  std::int32_t max_sequence_tokens_;
  bool has_draft_head_;
  std::unordered_map<sequence_id, tracked_sequence> sequences_;
  std::vector<tracked_sequence*> running_;
  std::vector<seat_id> free_seats_;
  std::vector<token_id> joined_;  ///< Backs `first` where that reaches past the prompt.
  std::uint64_t batches_ = 0;
  reply_lengths replies_;
  std::int64_t promised_tokens_ = 0;  ///< The running sequences' `max_tokens`, and a page each.
  std::int64_t suspended_bytes_ = 0;  ///< What the waiting sequences held before their preemption.
  cache_stats totals_;                ///< Lookups, and all that earlier pools counted.
};

}  // namespace troupe::cache
