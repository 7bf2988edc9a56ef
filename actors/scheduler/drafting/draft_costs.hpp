// What drafts add to a step's time, learned from the steps that have run. No formula would do:
// a dense model verifies a few for nothing, a mixture reads more experts, and kernels change at
// certain sizes.
#pragma once

#include <compare>
#include <cstdint>
#include <map>

namespace troupe::scheduling {

/// A step without prompt tokens.
struct step_size {
  std::int32_t sequences = 0;
  std::int32_t drafts = 0;       ///< Of all sequences.
  std::int32_t head_rounds = 0;  ///< The most drafts that the head makes for one of them.

  friend auto operator<=>(const step_size&, const step_size&) = default;
};

class draft_costs {
public:
  void observe(step_size size, std::int64_t device_us);

  /// Whether a step without drafts has been timed lately, since its time changes with the context.
  bool knows_plain_step(std::int32_t sequences) const;
  /// The step's time as a multiple of a plain one's. It is hopeful until a like step has been
  /// timed, so that each size that could pay gets tried.
  double slowdown(step_size size) const;

private:
  /// The first runs of a size load kernels and record graphs, and any run may be held up.
  struct steady_mean {
    double value = 0;
    std::int32_t samples = 0;
    std::uint64_t last_step = 0;

    void add(double sample, std::uint64_t step);
  };

  const steady_mean* find(step_size size, std::uint64_t most_age) const;

  /// By size class: microseconds for plain steps, and multiples of those for the others.
  std::map<step_size, steady_mean> means_;
  std::uint64_t steps_ = 0;
};

}  // namespace troupe::scheduling
