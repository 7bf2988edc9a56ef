#pragma once

#include "troupe/actors/engine/supervisor_actor.hpp"

namespace troupe::engine {

struct group_terms {
  std::int64_t generation = 0;
  std::int32_t max_context = 0;
  std::string fingerprint;  ///< Of the model that remote workers must have.
};

/// One generation of an engine's workers. The group starts them or lets them join, and carries
/// their all-gathers and heartbeats. When one ends, it tells `supervisor`, stops the rest and
/// quits. Its processes are gone by the time that its monitors hear of it.
worker_group_actor spawn_worker_group(caf::actor_system& system, const engine_options& options,
                                      const group_terms& terms, const supervisor_actor& supervisor);

}  // namespace troupe::engine
