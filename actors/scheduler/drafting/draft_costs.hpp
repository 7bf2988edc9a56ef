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
  bool is_masked = false;        ///< It may wait for masks, and drafts need more of those.
  std::int64_t context = 0;      ///< Of all sequences.

  void add_sequence(std::int32_t position, bool has_grammar) {
    ++sequences;
    context += position;
    is_masked = is_masked || has_grammar;
  }

  friend auto operator<=>(const step_size&, const step_size&) = default;
};

class draft_costs {
public:
  void observe(step_size size, std::int64_t device_us);

  /// Whether such a step without its drafts has been timed lately, and with about this context.
  bool knows_plain_step(step_size size) const;
  /// The step's time as a multiple of a plain one's. It is hopeful until a like step has been
  /// timed, so that each size that could pay gets tried.
  double slowdown(step_size size) const;

private:
  /// The first runs of a size load kernels and record graphs, and any run may be held up.
  struct steady_mean {
    double value = 0;
    std::int32_t samples = 0;
    std::uint64_t last_step = 0;
    std::int64_t context = 0;  ///< Of a plain step's last sample.

    void add(double sample, std::uint64_t step);
  };

  bool is_current(const steady_mean& plain, std::int64_t context) const;
  const steady_mean* find(step_size size) const;

  /// By size class: microseconds for plain steps, and multiples of those for the others.
  std::map<step_size, steady_mean> means_;
  std::uint64_t steps_ = 0;
};

}  // namespace troupe::scheduling
