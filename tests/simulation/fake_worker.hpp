#pragma once

#include <span>

#include "troupe/tests/simulation/fake_tiers.hpp"

namespace troupe::simulation {

/// Runs the fake model in a real buffer, at the physical indices that it is given, so that pages
/// and states that overlap destroy each other. Throws on a batch that breaks the protocol.
class fake_worker {
public:
  fake_worker(const bind_worker& binding, std::int32_t seats, std::int32_t token_budget,
              fake_disk* disk = nullptr);
  fake_worker(const fake_worker&) = delete;
  fake_worker& operator=(const fake_worker&) = delete;

  fake_tiers& tiers() { return tiers_; }
  /// The fences at which a copy had not run yet.
  std::int64_t stalls() const { return stalls_; }

  /// Runs the batch up to its draws. One without sequences has none.
  void forward(const batch& work);
  /// Finishes that batch. Reports the device time of a 48B model on a fast GPU, times `slowness`.
  step_result sample(const batch& work, std::span<const token_mask> masks, double slowness);
  /// Both, for a batch without masks.
  step_result run(const batch& work, double slowness = 1) {
    forward(work);
    return sample(work, {}, slowness);
  }

private:
  struct seat {
    std::optional<fake_sampler> sampler;
    fake_pass pass;  ///< As its last share left it.
    sequence_result result;
  };

  std::span<word> entry(std::int64_t index, std::int64_t bytes);
  std::span<word> words_of(physical_page page);
  std::span<word> words_of(physical_state state);
  word load(physical_state state);
  void store(physical_state state, word value);

  void check(const batch& work);
  void apply(const pool_transfer& transfer);
  word& row_of(const batch_sequence& share, std::int32_t position);
  fake_pass resume(const batch_sequence& share, std::int32_t position);
  void forward(const batch_sequence& share);
  /// `allowed` has a mask for each draw that may count.
  sequence_result sample(const batch_sequence& share, std::span<const std::uint32_t> allowed);

  bind_worker binding_;
  std::int32_t token_budget_;
  std::vector<word> pool_;
  fake_disk own_disk_;
  fake_tiers tiers_;
  std::int64_t stalls_ = 0;
  std::vector<seat> seats_;
  std::uint64_t batches_ = 0;
};

}  // namespace troupe::simulation
