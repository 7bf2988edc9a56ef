#include "troupe/actors/cache_manager/growth_forecast.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace troupe::cache {
namespace {

constexpr std::int32_t remembered_replies = 256;
/// Stands for a reply that `max_tokens` cut off, whose own length is unknown.
constexpr std::int32_t cut_off = std::numeric_limits<std::int32_t>::max();
/// The margin for wrong guesses, in units of the root of their squares' sum.
constexpr double margin = 0.6;
/// Sequences count as ending together within this fraction of their lives.
constexpr std::int32_t cohorts = 8;

}  // namespace

void reply_lengths::record(const tracked_sequence& ended) {
  const auto length = static_cast<std::int32_t>(ended.generated.size());
  horizon_ = std::max({least_horizon, length, horizon_ - horizon_ / remembered_replies});
  const bool at_limit = length >= ended.spec->max_tokens;
  if (ended.spec->stop_tokens.empty() || (at_limit && length < page_tokens)) {
    return;  // It says nothing about where the model stops.
  }
  recent_.push_back(at_limit ? cut_off : length);
  sorted_.insert(std::ranges::upper_bound(sorted_, recent_.back()), recent_.back());
  if (std::ssize(recent_) > remembered_replies) {
    sorted_.erase(std::ranges::lower_bound(sorted_, recent_.front()));
    recent_.pop_front();
  }
}

std::int32_t reply_lengths::remaining(const tracked_sequence& sequence) const {
  const sequence_spec& spec = *sequence.spec;
  const auto length = static_cast<std::int32_t>(sequence.generated.size());
  std::int32_t expected = spec.max_tokens;
  if (!spec.stop_tokens.empty()) {
    // Each sequence keeps one quantile of the longer replies, so that together they have the same
    // spread. The place past the last stands for a reply that is longer than any so far.
    const auto longer = std::ranges::upper_bound(sorted_, std::max(length, spec.min_tokens));
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    const auto own = static_cast<std::int64_t>(sequence.id.value() * golden_ratio >> 48U);
    // A waiting sequence counts as long, or those that drew a short reply would always get in.
    const auto quantile = sequence.running ? own : std::max<std::int64_t>(own, 3 << 14);
    const auto drawn = longer + (sorted_.end() - longer + 1) * quantile / (1 << 16);
    // Short replies are the first to end and be known, so none counts as about to end.
    expected = drawn != sorted_.end() && *drawn != cut_off
                   ? std::max(*drawn - length, length / 4)
                   : std::max({length, unknown_tokens, spec.min_tokens - length});
  }
  return std::max(std::min({expected, std::max(horizon_, length), spec.max_tokens - length}), 0);
}

void growth_forecast::add(const outlook& running) {
  running_.insert(std::ranges::upper_bound(running_, running.steps, {}, &outlook::steps), running);
}

bool growth_forecast::has_room(const outlook& newcomer, std::int64_t unheld_bytes,
                               std::int64_t rivals) const {
  return running_.empty() || (newcomer.own_bytes + peak_growth(newcomer) <= unheld_bytes &&
                              !would_crowd(newcomer, rivals));
}

bool growth_forecast::has_room_without_passers(const outlook& newcomer, std::int64_t unheld_bytes,
                                               std::int64_t rivals) const {
  growth_forecast others(geometry_, pool_bytes_);
  for (const outlook& one : running_) {
    if (one.passed) {
      unheld_bytes += one.own_bytes;
    } else {
      others.running_.push_back(one);
    }
  }
  return others.running_.size() < running_.size() &&
         others.has_room(newcomer, unheld_bytes, rivals);
}

std::int64_t growth_forecast::peak_growth(const outlook& newcomer) const {
  // Memory peaks just before some sequence ends. Counting in tokens finds which.
  std::int32_t peak_step = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t growing = std::ssize(running_) + 1;
  std::int64_t freed_bytes = 0;
  const auto consider = [&](std::int32_t step) {
    if (const auto bytes = growing * step * geometry_.token_bytes - freed_bytes;
        bytes > peak_bytes) {
      peak_step = step;
      peak_bytes = bytes;
    }
  };
  for (auto one = running_.begin(); one != running_.end() && one->steps < newcomer.steps; ++one) {
    consider(one->steps);
    --growing;
    freed_bytes += one->own_bytes;
  }
  consider(newcomer.steps);

  // That step is then counted in whole pages. A sequence's last token takes no room.
  std::int64_t bytes = 0;
  double guessed = 0;
  const auto count = [&](const outlook& one) {
    bytes += one.steps < peak_step ? -one.own_bytes
                                   : pages_for(std::max(peak_step - 1 - one.spare_tokens, 0)) *
                                         geometry_.page_bytes();
    guessed +=
        one.is_guess ? std::pow(std::min(one.steps, newcomer.steps) * geometry_.token_bytes, 2) : 0;
  };
  count(newcomer);
  std::ranges::for_each(running_, count);
  // The errors of guesses partly cancel, so the margin for them grows with the root of their
  // number.
  return std::max<std::int64_t>(bytes, 0) + std::llround(margin * std::sqrt(guessed));
}

/// Replies of one length that start together leave the pool half empty for most of their time. When
/// there is work for more than a pool, they start in cohorts, so that some are always ending.
bool growth_forecast::would_crowd(const outlook& newcomer, std::int64_t rivals) const {
  const std::int64_t growth_bytes = newcomer.steps * geometry_.token_bytes;
  if (!newcomer.ends_at_limit || growth_bytes <= newcomer.own_bytes) {
    return false;
  }
  std::int64_t demand = rivals * (newcomer.own_bytes + growth_bytes);
  std::int64_t cohort = 0;
  for (const outlook& one : running_) {
    demand += one.own_bytes + one.steps * geometry_.token_bytes;
    const std::int32_t lead = newcomer.steps - one.steps;
    cohort += 0 <= lead && lead < newcomer.steps / cohorts ? 1 : 0;
  }
  return 2 * demand > 3 * pool_bytes_ &&
         cohort * (newcomer.own_bytes + growth_bytes / 2) > pool_bytes_ / cohorts;
}

}  // namespace troupe::cache
