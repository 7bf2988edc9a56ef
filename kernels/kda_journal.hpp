// Decodes that leave a state's matrices unwritten.
//
// A token's update, S = decay * S + key * delta^T, takes 1.5 KiB for a head, and the matrix 64 KiB.
// So a decode may note it in a journal instead of writing the matrix, and the next ones replay it.
// They repeat the same operations, which gives the same bits. The history is always written.
#pragma once

#include <span>

#include "troupe/kernels/pool_view.hpp"

namespace troupe::kernels {

inline constexpr std::int32_t journal_updates = 3;

/// Of one head.
struct alignas(16) kda_update {
  static constexpr std::int32_t channels = 128;

  float decay[channels];
  float key[channels];
  float delta[channels];
};

/// One layer's part of every journal.
struct kda_journals {
  kda_update* updates = nullptr;  ///< [journals, heads, journal_updates], oldest first.
  std::int32_t heads = 0;

  TROUPE_HOST_DEVICE kda_update* of(std::int32_t journal, std::int32_t head) const {
    return updates + (std::int64_t{journal} * heads + head) * journal_updates;
  }
};

/// What one row of a decode does. By default it has no journal.
struct journal_use {
  std::int32_t journal = 0;
  std::int32_t noted = 0;  ///< The updates that the state lacks.
  bool writes = true;      ///< Otherwise it notes one more.
};

struct lagging_state {
  physical_state state;
  std::int32_t journal;
  std::int32_t noted;
};

/// Writes what states lack. It must precede every use of them but `kda_decode`.
struct kda_catch_up_op {
  state_slots slots;
  kda_journals journals;
  std::span<const lagging_state> states;  ///< On the host.
};

}  // namespace troupe::kernels
