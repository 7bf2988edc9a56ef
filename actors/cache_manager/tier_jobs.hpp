// The tiers' jobs that some rank has not reported yet.
#pragma once

#include <map>
#include <optional>

#include "troupe/actors/cache_manager/host_cache.hpp"

namespace troupe::cache {

enum class job_kind : std::uint8_t { store, load, find, read, write, erase, clear };

/// With what the ranks have reported so far.
struct tier_job {
  std::uint64_t number = 0;
  job_kind kind = job_kind::store;
  host_entry held;  ///< Every block that the job reads or writes.
  std::int32_t reports = 0;
  bool failed = false;                ///< On any rank.
  std::int64_t bytes = 0;             ///< The most on one rank.
  std::vector<std::int32_t> lengths;  ///< Those that every rank has found, longest first.

  bool is_copy() const { return kind == job_kind::store || kind == job_kind::load; }
};

class tier_jobs {
public:
  explicit tier_jobs(std::int32_t ranks) : ranks_(ranks) {}

  /// Returns its number.
  std::uint64_t open(job_kind kind, host_entry held = {});
  /// Returns the job if this was its last report. Its entry is then the caller's to release.
  std::optional<tier_job> on_report(const tier_report& report);

  const std::map<std::uint64_t, tier_job>& all() const { return open_; }
  bool is_open(std::uint64_t number) const { return open_.contains(number); }
  bool has_open_up_to(std::uint64_t number) const {
    return !open_.empty() && open_.begin()->first <= number;
  }
  std::int64_t open_copies() const;
  std::uint64_t last_number() const { return last_number_; }

private:
  std::int32_t ranks_;
  std::uint64_t last_number_ = 0;
  std::map<std::uint64_t, tier_job> open_;
};

}  // namespace troupe::cache
