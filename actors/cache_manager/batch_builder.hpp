// Turns the scheduler's plans into batches. All of the cache manager but its mailbox.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "troupe/actors/cache_manager/tracked_sequence.hpp"
#include "troupe/config/engine_options.hpp"

namespace troupe::cache {

struct built_step {
  step_planned planned;
  std::optional<troupe::batch> batch;  ///< Set if there are shares. It must reach every worker.
};

class batch_builder {
public:
  batch_builder(const engine_options& options, const pool_opened& pool, pool_identity identity);

  built_step build(step_plan plan);
  /// No sequence may be running.
  void flush();
  cache_stats stats() const;
  /// Throws if the books do not balance. Takes time in proportion to the cache.
  void audit() const;

private:
  struct share {
    tracked_sequence* sequence = nullptr;
    std::int32_t length = 0;
    std::vector<reserved_checkpoint> checkpoints;

    std::int32_t end() const { return sequence->computed + length; }
  };

  /// The step being built. It names entries by virtual id, because allocations may yet move them.
  struct draft {
    step_planned planned;
    std::vector<share> spans;
    std::vector<seat_setup> seats;
    std::int32_t tokens_left = 0;
  };

  tracked_sequence& find(sequence_id id);
  /// The sequence's first `count` tokens in one piece. Good until the next call.
  std::span<const token_id> first(const tracked_sequence& sequence, std::int32_t count);
  void depart(const departure& leaving);
  void arrive(arrival&& arrived, step_planned& planned);

  void add_decodes(const step_plan& plan, draft& step);
  void add_prefills(const step_plan& plan, draft& step);
  bool admit(tracked_sequence& sequence, draft& step);
  bool still_awaits_prefix(tracked_sequence& sequence);
  bool finds_leader(tracked_sequence& sequence, std::int32_t hit);
  void count_lookup(const tracked_sequence& sequence, const prefix_match& match);
  void reserve_checkpoints(draft& step);

  batch_sequence translate(const share& part);
  void publish(const share& part);

  mamba_radix_cache cache_;
  pool_identity identity_;
  std::int32_t max_sequence_tokens_;
  std::unordered_map<sequence_id, tracked_sequence> sequences_;
  std::vector<tracked_sequence*> prefilling_;
  std::vector<seat_id> free_seats_;
  std::vector<token_id> joined_;  ///< Backs `first` where that reaches past the prompt.
  std::uint64_t batches_ = 0;
  cache_stats lookups_;  ///< Only the totals of lookups.
};

}  // namespace troupe::cache
