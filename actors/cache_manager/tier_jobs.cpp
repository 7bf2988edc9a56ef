#include "troupe/actors/cache_manager/tier_jobs.hpp"

#include <algorithm>

namespace troupe::cache {

std::uint64_t tier_jobs::open(job_kind kind, host_entry held) {
  ++last_number_;
  open_[last_number_] = {.number = last_number_, .kind = kind, .held = std::move(held)};
  return last_number_;
}

std::optional<tier_job> tier_jobs::on_report(const tier_report& report) {
  const auto found = open_.find(report.job);
  TROUPE_ENSURE(found != open_.end());
  tier_job& job = found->second;
  TROUPE_ENSURE(!report.failed || !job.is_copy());
  job.failed = job.failed || report.failed;
  job.bytes = std::max(job.bytes, report.bytes);
  if (job.reports++ == 0) {
    job.lengths = report.lengths;
  }
  std::erase_if(job.lengths,
                [&](auto length) { return !std::ranges::count(report.lengths, length); });
  if (job.reports < ranks_) {
    return std::nullopt;
  }
  return std::move(open_.extract(found).mapped());
}

std::int64_t tier_jobs::open_copies() const {
  return std::ranges::count_if(open_, [](const auto& entry) { return entry.second.is_copy(); });
}

}  // namespace troupe::cache
