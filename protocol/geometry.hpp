#pragma once

#include <cstdint>

#include "troupe/protocol/ids.hpp"

namespace troupe {

/// All that the cache knows of a model: its sizes on one device.
struct cache_geometry {
  std::int64_t token_bytes = 0;  ///< One token's KV rows, over all layers.
  std::int64_t state_bytes = 0;  ///< One recurrent state with its convolution history; 0 if none.

  constexpr std::int64_t page_bytes() const { return token_bytes * page_tokens; }
  constexpr bool has_state() const { return state_bytes > 0; }

  constexpr void operator+=(const cache_geometry& more) {
    token_bytes += more.token_bytes;
    state_bytes += more.state_bytes;
  }

  friend bool operator==(const cache_geometry&, const cache_geometry&) = default;
};

/// The least that a step reads and computes on one device, besides the cache's rows and states.
struct step_cost {
  std::int64_t weight_bytes = 0;     ///< The weights that every step reads.
  std::int64_t expert_bytes = 0;     ///< One routed expert of each layer.
  std::int64_t token_flops = 0;      ///< For each token.
  std::int64_t pair_flops = 0;       ///< For each token, times the tokens that it attends to.
  std::int64_t unwritten_bytes = 0;  ///< Of a state: what a decode, on average, need not write.
};

}  // namespace troupe
