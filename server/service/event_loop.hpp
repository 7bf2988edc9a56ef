#pragma once

#include <chrono>
#include <functional>

#include "troupe/server/options/server_options.hpp"
#include "troupe/server/service/tenant.hpp"

namespace troupe::server {

using clock = std::chrono::steady_clock;
using task = std::function<void()>;

/// The event loop copies no more than this in one piece.
inline constexpr std::size_t light_copy_bytes = std::size_t{256} << 10;

/// The one thread that owns every connection and request. Nothing slow may run on it.
class event_loop {
public:
  virtual ~event_loop() = default;

  /// May be called from any thread. Tasks run in the order in which they were posted.
  virtual void post(task work) = 0;
  /// A clock that stands still while the process is suspended, so that no deadline passes in a
  /// pause. `after` follows it.
  virtual clock::time_point now() = 0;
  virtual void after(seconds delay, task work) = 0;
  /// Runs `work`, which must not throw, on another thread, and `then` on this one after it. Tenants
  /// take turns on those threads.
  virtual void offload(tenant_id tenant, task work, task then) = 0;
};

}  // namespace troupe::server
