// The link between an engine and a worker process, and how the worker joins over it.
#pragma once

#include <optional>

#include "troupe/config/engine_options.hpp"
#include "troupe/config/worker_site.hpp"
#include "troupe/protocol/type_ids.hpp"

namespace troupe {

/// The version and a hash of all sources that an engine and its workers must agree on.
/// WriteBuildId.cmake defines it.
const char* build_id();

/// Prepares an actor system for links of mutual TLS. Links `between_hosts` are given up after a
/// minute of silence. Others never are, since CAF cannot tell a silent peer from a suspension of
/// its own process; the engine's supervisor can.
void enable_links(caf::actor_system_config& config, const tls_files& tls, bool between_hosts);

struct engine_address {
  std::string host;
  std::uint16_t port = 0;
};

/// Offers a worker at `site` to the engine at `address`, and returns when the engine has no more
/// use for it or cannot be heard. The worker may then be stuck in a collective operation, so the
/// caller should end the process. Throws `failure`: with `errc::unavailable` if no engine that
/// trusts these credentials takes a worker there now, or with the reason why it refuses this one.
/// `rank` is for processes that the engine started itself.
void work_for_engine(caf::actor_system& system, const engine_address& address,
                     const worker_site& site, std::optional<std::int32_t> rank);

}  // namespace troupe
