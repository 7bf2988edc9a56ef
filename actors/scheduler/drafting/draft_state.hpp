#pragma once

#include <optional>

#include "troupe/actors/scheduler/drafting/suffix_guesser.hpp"

namespace troupe::scheduling {

/// What the drafter keeps of a running sequence.
struct draft_state {
  std::vector<token_id> drafts;  ///< In the last plan that had it decode,
  std::uint64_t step = 0;        ///< which was this one.

  std::optional<suffix_guesser> guesser;
  std::int32_t read = 0;  ///< The positions that the guesser has passed.

  // The head's drafts that came to be compared with a draw. Older ones count less.
  float head_trials = 0;
  float head_hits = 0;
};

}  // namespace troupe::scheduling
