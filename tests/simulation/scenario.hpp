// What a seed stands for: an engine's shape, and its requests.
#pragma once

#include <initializer_list>

#include "troupe/config/engine_options.hpp"
#include "troupe/tests/simulation/fake_model.hpp"

namespace troupe::simulation {

/// Gives the same numbers with every standard library, so that a seed fails everywhere.
class dice {
public:
  explicit dice(word seed) : seed_(mix(seed, 0)) {}

  std::int32_t below(std::int64_t bound) {
    TROUPE_ENSURE(bound > 0);
    return static_cast<std::int32_t>((mix(seed_, ++rolls_) >> 24U) % static_cast<word>(bound));
  }
  std::int32_t between(std::int32_t least, std::int32_t most) {
    return least + below(most - least + 1);
  }
  bool one_in(std::int32_t chances) { return below(chances) == 0; }
  std::int32_t one_of(std::initializer_list<std::int32_t> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

private:
  word seed_;
  word rolls_ = 0;
};

struct scenario {
  explicit scenario(dice& random);

  engine_options options;
  cache_geometry geometry;
  std::int32_t workers = 1;
  double slowness = 1;          ///< Scales the device time that steps report.
  std::int32_t device_lag = 1;  ///< Turns that a worker takes for a batch, on average.
  /// Many long replies at once in a small pool, which is what it takes to preempt.
  bool crowded = false;
  /// Prompts come back long after they have left a small pool, which is what it takes to restore.
  bool revisits = false;
  bool has_draft_head = false;
  std::int32_t tier_lag = 1;     ///< Turns that a worker takes for a tier's job, on average.
  std::int32_t disk_health = 0;  ///< One in so many of the disk's jobs fails; none if it is 0.
  std::int32_t restarts = 0;     ///< At most. A third could fail a request.
  std::int32_t context_length = 0;
  std::int32_t requests = 0;
  std::int32_t pace = 1;  ///< Deliveries between two moves of the clients, on average.

private:
  void add_tiers(dice& random, std::int64_t least_pool);
};

/// Makes requests that repeat, continue, cut short and fork earlier ones.
class request_source {
public:
  request_source(dice& random, const scenario& shape)
      : random_(random),
        context_length_(shape.context_length),
        crowded_(shape.crowded),
        revisits_(shape.revisits) {}

  /// The samples of one request.
  submit_sequences next();
  /// Offers a prompt with its output to later requests.
  void remember(std::vector<token_id> tokens) { known_.push_back(std::move(tokens)); }

private:
  std::vector<token_id> next_prompt();

  dice& random_;
  std::int32_t context_length_;
  bool crowded_;
  bool revisits_;
  std::vector<std::vector<token_id>> known_;
  std::uint64_t sequences_ = 0;
};

}  // namespace troupe::simulation
