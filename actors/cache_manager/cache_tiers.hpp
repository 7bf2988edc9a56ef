// When entries pass between the pool, the host and the disk.
#pragma once

#include <deque>
#include <unordered_map>

#include "troupe/actors/cache_manager/disk_tier.hpp"
#include "troupe/actors/cache_manager/mamba_radix_cache.hpp"

namespace troupe::cache {

struct tier_layout {
  std::int64_t host_bytes = 0;
  bool has_disk = false;
  std::int32_t ranks = 1;
};

/// An entry goes to the host shortly before its eviction, so that the two hold different entries
/// and no step waits for the copy. It goes to the disk when its sequence ends, through the host.
///
/// Copies are recorded in the pool's translator, and the disk's jobs are taken from here.
class cache_tiers {
public:
  cache_tiers(mamba_radix_cache& pool, const tier_layout& layout, block_announcer* host_announcer);
  cache_tiers(const cache_tiers&) = delete;
  cache_tiers& operator=(const cache_tiers&) = delete;

  /// What the host tier could supply at present.
  std::int32_t host_hit(const cache_namespace& owner, std::span<const token_id> tokens) {
    return host_.match(owner, tokens).hit;
  }
  /// The best of all tiers, given the pool's match of these tokens. Unset while the disk is asked.
  std::optional<prefix_match> match(sequence_id id, const cache_namespace& owner,
                                    std::span<const token_id> tokens, prefix_match in_pool);
  /// As `mamba_radix_cache::admit`, and starts the copy of a restored hit. `is_shared` says that
  /// other prompts are expected to part where the hit ends.
  std::optional<lease> admit(sequence_id id, const cache_namespace& owner,
                             std::span<const token_id> tokens, const prefix_match& match,
                             bool is_shared);
  /// Publishes a restored hit, if it has arrived. Until then the lease must not be used. For a
  /// sequence that `is_alone` the device waits instead, which spares a round of messages.
  bool finish_restore(sequence_id id, lease& held, std::span<const token_id> tokens, bool is_alone);
  /// For every sequence that leaves.
  void forget(sequence_id id);

  /// For a sequence that has ended with these tokens in the pool. If the device `is_idle`, copying
  /// costs nothing, and all its checkpoints go to the host's free memory.
  void keep(const cache_namespace& owner, std::span<const token_id> tokens, std::int32_t hit,
            bool is_idle);
  /// For a sequence that has failed, and whose entries may hold NaN.
  void discard(const cache_namespace& owner, std::span<const token_id> tokens);
  /// Orders the copies and writes that nobody waits for. Call it between batches only, when all
  /// that is in the tree has been given to the workers.
  void work_ahead();
  std::vector<disk_job> take_disk_jobs();

  void on_report(const tier_report& report);
  bool needs_ticks() const { return disk_ && disk_->needs_ticks(); }
  void on_tick();
  /// Whether a sequence has stopped waiting since the last call.
  bool take_news();

  void start_flush();
  bool is_flushing() const { return jobs_.has_open_up_to(last_before_flush_); }
  bool has_flush_failed() const { return disk_ && disk_->has_clear_failed(); }
  /// Has `work_ahead` write every entry to the disk, the most valuable first.
  void start_saving() { is_saving_ = disk_.has_value(); }
  bool is_saving() const { return is_saving_; }

  void add_stats(cache_stats& stats) const;
  void audit() const;

private:
  /// How far `work_ahead` looks in the ranking, at most.
  static constexpr std::int32_t most_entries_ahead = 512;

  /// Copies run in order, so one that a step waits for must not find many spare ones before it.
  static constexpr std::int32_t most_copies_ahead = 2;
  /// So many may be open merely because each starts after the steps that are queued before it.
  static constexpr std::int32_t fewest_copies_behind = 16;
  /// Of the sequences that wait for such a copy. Further ones are written when they leave the pool.
  static constexpr std::size_t most_ended_tokens = 1 << 24;

  struct ended_sequence {
    cache_namespace owner;
    std::vector<token_id> tokens;
    std::int32_t hit = 0;
    bool is_idle = false;
  };

  struct restore {
    std::uint64_t job = 0;
    std::optional<checkpoint> kept;  ///< Set if the pool should have it too.
  };

  enum class urgency : std::uint8_t {
    spare,    ///< It takes free memory only.
    passing,  ///< It is on its way to the disk, and the pool keeps it for now.
    needed,
  };

  bool store(radix_node& node, urgency why, bool writes, bool is_minor);
  void store_entries_of(const ended_sequence& ended);
  void store_ended_sequences();
  void back_up(radix_node& node);
  void back_up_next_victims();
  bool save_all(bool minor);

  mamba_radix_cache& pool_;
  host_cache host_;
  tier_jobs jobs_;
  std::optional<disk_tier> disk_;
  std::unordered_map<sequence_id, restore> restores_;
  std::deque<ended_sequence> ended_;
  std::size_t ended_tokens_ = 0;
  std::uint64_t last_before_flush_ = 0;
  bool is_saving_ = false;
  bool has_news_ = false;
  tier_stats host_totals_;
  std::int64_t disk_hit_tokens_ = 0;
};

}  // namespace troupe::cache
