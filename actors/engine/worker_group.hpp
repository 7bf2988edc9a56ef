#pragma once

#include <chrono>

#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe::engine {

struct group_terms {
  std::int32_t max_context = 0;
  std::string stamp;  ///< Of the checkpoint when the engine started. No other is loaded.
  std::chrono::seconds delay{0};       ///< Before the workers are started.
  std::chrono::seconds load_limit{0};  ///< For a restart, from when all have joined.
};

/// One generation of an engine's workers, which live and die together. The group starts them or
/// lets them join, and carries their all-gathers. When one ends, falls silent, or leaves
/// `scheduler` without a step for too long, the group stops the rest and quits with
/// `errc::worker_failed`. Its processes are gone by the time that its monitors hear of it.
worker_group_actor spawn_worker_group(caf::actor_system& system, const engine_options& options,
                                      const group_terms& terms, const scheduler_actor& scheduler);

}  // namespace troupe::engine
