#pragma once

#include <optional>

#include "troupe/actors/scheduler/drafting/suffix_guesser.hpp"

namespace troupe::scheduling {

/// How one source of drafts has lately fared with one sequence. Older trials count less.
struct track_record {
  float trials = 0;
  float hits = 0;

  void fade(float share) {
    trials -= share * trials;
    hits -= share * hits;
  }
};

/// What the drafter keeps of a running sequence.
struct draft_state {
  /// Those of the last plan that had it decode; after that plan's answer, those that found room.
  std::vector<token_id> drafts;
  std::uint64_t step = 0;  ///< That plan's.

  std::optional<suffix_guesser> guesser;
  std::int32_t read = 0;  ///< The positions that the guesser has passed.

  track_record head;
  track_record forced;
};

}  // namespace troupe::scheduling
