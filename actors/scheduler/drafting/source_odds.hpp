#pragma once

#include <algorithm>

#include "troupe/actors/scheduler/drafting/draft_state.hpp"

namespace troupe::scheduling {

/// The chance that a source's next token is right if those before it are. A sequence starts from
/// the rate of all sequences, and its own record soon outweighs that.
class source_odds {
public:
  explicit source_odds(float first_rate) : rate_(first_rate) {}

  float of(const track_record& own) const {
    return (own.hits + prior_trials * rate_) / (own.trials + prior_trials);
  }

  /// The first `right` of `offered` tokens were right. Those after a wrong one tell nothing.
  void observe(track_record& own, std::int64_t offered, std::int64_t right) {
    for (std::int64_t trial = 0; trial < std::min(offered, right + 1); ++trial) {
      const float hit = trial < right ? 1 : 0;
      rate_ += learning_rate * (hit - rate_);
      own.fade(learning_rate);
      own.trials += 1;
      own.hits += hit;
    }
  }

private:
  static constexpr float learning_rate = 1.0F / 32;
  static constexpr float prior_trials = 8;

  float rate_;
};

}  // namespace troupe::scheduling
