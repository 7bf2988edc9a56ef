// The tables of one step over chains, with the verdicts that its fold reads.
#pragma once

#include "troupe/tests/kernels/harness/state_step.hpp"

namespace troupe::testing {

class chain_step {
public:
  /// Each share is a chain, of which `rejected` has the same place. Seats run against that order.
  chain_step(kernels::backend& device, const std::vector<state_share>& shares,
             const std::vector<std::int32_t>& rejected)
      : rows_(device, shares),
        chains_(device, chains_of(shares)),
        seats_(device, seats_of(rejected)) {}

  kernels::chain_tables to_verify() const { return {rows_.for_decode().positions, chains_.view()}; }
  kernels::chain_tables to_fold() const {
    return {rows_.for_decode().positions, chains_.view(), seats_.data()};
  }

private:
  static std::vector<kernels::token_chain> chains_of(const std::vector<state_share>& shares) {
    std::vector<kernels::token_chain> chains;
    std::int32_t first = 0;
    auto seat = static_cast<std::int32_t>(shares.size());
    for (const auto& share : shares) {
      chains.push_back({first, share.tokens, seat_id(--seat), state_at(share.state)});
      first += share.tokens;
    }
    return chains;
  }

  static std::vector<kernels::seat_state> seats_of(const std::vector<std::int32_t>& rejected) {
    std::vector<kernels::seat_state> seats;
    for (auto count = rejected.rbegin(); count != rejected.rend(); ++count) {
      seats.push_back({.rejected = *count});
    }
    return seats;
  }

  state_step rows_;
  device_table<kernels::token_chain> chains_;
  device_array<kernels::seat_state> seats_;
};

}  // namespace troupe::testing
