#include "troupe/server/service/refusal_log.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "troupe/config/support/log.hpp"

namespace troupe::server {
namespace {

constexpr std::chrono::seconds summary_interval{10};

/// Only the messages of limits are logged. Others may quote a request, and so a prompt or a key.
std::string_view reason_of(const api_error& cause) {
  for (const int status : {408, 413, 429, 431, 503}) {
    if (cause.status == status) {
      return cause.message;
    }
  }
  const std::string_view field = cause.param;
  return cause.code.empty() ? field.substr(0, field.find_first_of(".[")) : cause.code;
}

}  // namespace

void refusal_log::record(const api_error& cause, tenant_id tenant, std::string_view route) {
  ++totals_[cause.status];
  if (log_each_) {
    const auto reason = reason_of(cause);
    log::info("refused a request{}{}{}{} with {}{}{}", route.empty() ? "" : " to ", route,
              tenant == keyless ? "" : " by ", name_of(tenant), cause.status,
              reason.empty() ? "" : ": ", reason);
    return;
  }
  if (unlogged_.empty()) {
    loop_.after(std::max<seconds>(next_summary_ - loop_.now(), seconds(0)),
                [this] { log_summary(); });
  }
  ++unlogged_[cause.status];
}

void refusal_log::log_summary() {
  std::string counts;
  for (const auto& [status, count] : std::exchange(unlogged_, {})) {
    counts += fmt::format("{}{} with {}", counts.empty() ? "" : ", ", count, status);
  }
  log::info("refused requests: {} (--log-requests shows each)", counts);
  next_summary_ = loop_.now() + summary_interval;
}

}  // namespace troupe::server
