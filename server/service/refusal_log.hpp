#pragma once

#include <cstdint>
#include <map>
#include <string_view>

#include "troupe/server/dialects/api_error.hpp"
#include "troupe/server/service/event_loop.hpp"

namespace troupe::server {

using counts_by_status = std::map<int, std::int64_t>;

/// Counts the requests that are refused, or that fail once their reply has begun. The log gets a
/// summary at intervals, so that a flood cannot fill it, and with `log_each` a line for each.
class refusal_log {
public:
  refusal_log(event_loop& loop, bool log_each) : loop_(loop), log_each_(log_each) {}

  /// `route` is the server's own name for it, never the client's path. It may be empty.
  void record(const api_error& cause, tenant_id tenant, std::string_view route = {});
  const counts_by_status& totals() const { return totals_; }

private:
  void log_summary();

  event_loop& loop_;
  bool log_each_;
  /// The usual ones start at 0, since Prometheus sees no increase in a series that is new.
  counts_by_status totals_{{400, 0}, {401, 0}, {429, 0}, {500, 0}, {503, 0}};
  counts_by_status unlogged_;
  clock::time_point next_summary_;
};

}  // namespace troupe::server
