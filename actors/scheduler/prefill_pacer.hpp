#pragma once

#include <algorithm>
#include <cstdint>

#include "troupe/protocol/inner/plan.hpp"

namespace troupe::scheduling {

/// Learns from measured steps how much prefill fits between two tokens of the decoding sequences.
class prefill_pacer {
public:
  static constexpr double target_step_us = 180'000;
  /// On a device that misses the target anyway, smaller chunks would only waste its time.
  static constexpr double least_work = 128;

  explicit prefill_pacer(std::int32_t token_budget) : work_budget_(token_budget) {}

  /// In units of `token_work`.
  double work_budget() const { return work_budget_; }

  void observe(double work, std::int64_t device_us) {
    if (work == 0 || device_us <= 0) {
      return;
    }
    // A small step is mostly fixed cost, so if it was quick it may raise the budget but not lower
    // it.
    const double fitting = work * target_step_us / static_cast<double>(device_us);
    const bool representative = fitting < work || work >= work_budget_ / 2;
    work_budget_ = std::max(fitting, representative ? least_work : work_budget_);
  }

private:
  double work_budget_;
};

}  // namespace troupe::scheduling
