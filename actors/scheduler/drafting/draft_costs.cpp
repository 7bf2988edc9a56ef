#include "troupe/actors/scheduler/drafting/draft_costs.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace troupe::scheduling {
namespace {

constexpr std::int32_t settling_samples = 3;
/// In steps: how long a plain step's time counts, and a slowdown.
constexpr std::uint64_t plain_lifetime = 128;
constexpr std::uint64_t slowdown_lifetime = 4096;

/// A context that differs by less than this, or by less than a quarter, takes about as long.
constexpr std::int64_t like_context_tokens = 4096;

// About what a dense model pays on a GPU.
constexpr double hoped_fixed_cost = 0.05;
constexpr double hoped_draft_cost = 0.03;
constexpr double hoped_round_cost = 0.08;

/// Counts up to 8 stand alone. Above, there are four classes to each doubling.
std::int32_t round_up_to_class(std::int32_t count) {
  const auto unit = static_cast<std::int32_t>(std::bit_floor(std::max(count, 4) / 4U));
  return (count + unit - 1) / unit * unit;
}

step_size class_of(step_size size) {
  return {round_up_to_class(size.sequences), round_up_to_class(size.drafts), size.head_rounds,
          size.is_masked};
}

step_size without_drafts(step_size size) {
  size.drafts = size.head_rounds = 0;
  return size;
}

}  // namespace

void draft_costs::steady_mean::add(double sample, std::uint64_t step) {
  samples = step - last_step > slowdown_lifetime ? 0 : samples;
  last_step = step;
  if (samples == settling_samples) {
    value += (std::min(sample, 2 * value) - value) / 4;
  } else {
    value = samples++ == 0 ? sample : std::min(value, sample);
  }
}

void draft_costs::observe(step_size size, std::int64_t device_us) {
  ++steps_;
  const auto time = static_cast<double>(std::max<std::int64_t>(device_us, 1));
  if (size.drafts == 0) {
    steady_mean& plain = means_[class_of(size)];
    plain.samples = is_current(plain, size.context) ? plain.samples : 0;
    plain.context = size.context;
    plain.add(time, steps_);
  } else if (knows_plain_step(size)) {
    means_[class_of(size)].add(time / means_.at(class_of(without_drafts(size))).value, steps_);
  }
}

bool draft_costs::knows_plain_step(step_size size) const {
  const steady_mean* plain = find(without_drafts(size));
  return plain != nullptr && is_current(*plain, size.context);
}

bool draft_costs::is_current(const steady_mean& plain, std::int64_t context) const {
  return steps_ - plain.last_step <= plain_lifetime &&
         std::abs(context - plain.context) <= std::max(context / 4, like_context_tokens);
}

double draft_costs::slowdown(step_size size) const {
  if (const steady_mean* known = find(size)) {
    return std::max(known->value, 1.0);
  }
  return 1 + hoped_fixed_cost + hoped_draft_cost * size.drafts / size.sequences +
         hoped_round_cost * size.head_rounds;
}

const draft_costs::steady_mean* draft_costs::find(step_size size) const {
  const auto found = means_.find(class_of(size));
  const bool counts = found != means_.end() && found->second.samples == settling_samples &&
                      steps_ - found->second.last_step <= slowdown_lifetime;
  return counts ? &found->second : nullptr;
}

}  // namespace troupe::scheduling
