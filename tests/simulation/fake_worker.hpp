#pragma once

#include <span>

#include "troupe/tests/simulation/fake_model.hpp"

namespace troupe::simulation {

/// Runs the fake model in a real buffer, at the physical indices that it is given, so that pages
/// and states that overlap destroy each other. Throws on a batch that breaks the protocol.
class fake_worker {
public:
  fake_worker(const bind_worker& binding, std::int32_t seats, std::int32_t token_budget);

  /// Reports the device time of a 48B model on a fast GPU, times `slowness`.
  step_result run(const batch& work, double slowness = 1);

private:
  std::span<word> entry(std::int64_t index, std::int64_t bytes);
  std::span<word> words_of(physical_page page);
  std::span<word> words_of(physical_state state);
  word load(physical_state state);
  void store(physical_state state, word value);

  void check(const batch& work);
  void apply(const pool_transfer& transfer);
  fake_pass resume(const batch_sequence& share);
  sequence_result forward(const batch_sequence& share);

  bind_worker binding_;
  std::int32_t token_budget_;
  std::vector<word> pool_;
  std::vector<std::optional<fake_sampler>> seats_;
  std::uint64_t batches_ = 0;
};

}  // namespace troupe::simulation
