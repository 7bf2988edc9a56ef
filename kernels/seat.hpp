// What the device keeps of a running sequence between steps, because the host learns it too late.
#pragma once

#include "troupe/kernels/tensor.hpp"
#include "troupe/protocol/inner/drafts.hpp"
#include "troupe/protocol/inner/ids.hpp"

namespace troupe::kernels {

/// Only 32-bit integers, so that ranks can share it by a sum.
struct seat_state {
  token_id tokens[max_chain_tokens];  ///< The last that was drawn, then the draft head's guesses.
  std::int32_t rejected;              ///< Of the drafts in its last chain.
};

/// A row's token: given, or one of its seat's.
struct token_source {
  bool from_seat = false;
  token_id token = 0;
  seat_id seat;
  std::int32_t ahead = 0;  ///< An index into `seat_state::tokens`.

  TROUPE_HOST_DEVICE token_id resolve(const seat_state* seats) const {
    return from_seat ? seats[seat.value()].tokens[ahead] : token;
  }
};

}  // namespace troupe::kernels
