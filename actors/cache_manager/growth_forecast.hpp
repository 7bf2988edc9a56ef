// How much more of the pool the running sequences are going to take.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "troupe/actors/cache_manager/tracked_sequence.hpp"

namespace troupe::cache {

/// Guesses how long a reply will be from those that ended lately, since `max_tokens` is often
/// unset or far too high.
class reply_lengths {
public:
  /// For a reply that is longer than all that are known: it goes on for this many tokens, or for
  /// as many as it has.
  static constexpr std::int32_t unknown_tokens = 1024;
  /// A client may leave at any time, so no forecast looks further ahead than this, or than the
  /// longest recent reply.
  static constexpr std::int32_t least_horizon = 2048;

  void record(const tracked_sequence& ended);
  /// The tokens that it is expected to generate from here on.
  std::int32_t remaining(const tracked_sequence& sequence) const;

private:
  std::deque<std::int32_t> recent_;
  std::vector<std::int32_t> sorted_;  ///< The same, ascending.
  std::int32_t horizon_ = least_horizon;
};

/// A sequence's expected future. It grows by a token a step.
struct outlook {
  std::int32_t steps = 0;         ///< Until it ends.
  std::int32_t spare_tokens = 0;  ///< Left in its last page.
  std::int64_t own_bytes = 0;     ///< What it shares with no other, and so frees at its end.
  bool passed = false;            ///< As in `admission`.
  bool is_guess = false;          ///< A stop token may end it.
  bool ends_at_limit = false;     ///< By `max_tokens`.
};

class growth_forecast {
public:
  growth_forecast(cache_geometry geometry, std::int64_t pool_bytes)
      : geometry_(geometry), pool_bytes_(pool_bytes) {}

  void add(const outlook& running);
  /// Whether `unheld_bytes` suffice for the newcomer and everyone's growth, until it ends. `rivals`
  /// is how many sequences could start now, itself included.
  bool has_room(const outlook& newcomer, std::int64_t unheld_bytes, std::int64_t rivals) const;
  /// The same, had the sequences that passed another never been admitted.
  bool has_room_without_passers(const outlook& newcomer, std::int64_t unheld_bytes,
                                std::int64_t rivals) const;

private:
  std::int64_t peak_growth(const outlook& newcomer) const;
  bool would_crowd(const outlook& newcomer, std::int64_t rivals) const;

  cache_geometry geometry_;
  std::int64_t pool_bytes_;
  std::vector<outlook> running_;  ///< By their ends, soonest first.
};

}  // namespace troupe::cache
