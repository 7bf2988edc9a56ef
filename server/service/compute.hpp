#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "troupe/server/service/engine_client.hpp"
#include "troupe/server/service/event_loop.hpp"

namespace troupe::server {

/// A body of more bytes is read, and a reply with more tokens and log-probabilities is written,
/// off the event loop.
inline constexpr std::size_t light_body_bytes = std::size_t{64} << 10;
inline constexpr std::int64_t light_reply_entries = 4096;

/// Gives `then` the result of `work`, or what it threw. Light work runs at once. Heavy work runs,
/// and is destroyed, on another thread; `then` always runs on the loop.
template <class Work, class Then>
void compute(event_loop& loop, tenant_id tenant, bool heavy, Work work, Then then) {
  using result = outcome<decltype(work())>;
  auto attempt = [work = std::move(work)]() mutable -> result {
    try {
      return work();
    } catch (const std::exception& thrown) {
      return to_error(thrown);
    }
  };
  if (!heavy) {
    then(attempt());
    return;
  }
  const auto slot = std::make_shared<result>(error{});
  loop.offload(
      tenant, [slot, attempt = std::move(attempt)]() mutable { *slot = attempt(); },
      [slot, then = std::move(then)]() mutable { then(std::move(*slot)); });
}

}  // namespace troupe::server
