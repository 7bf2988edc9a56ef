#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe {

/// The actor that queues sequences and plans steps. Submit to it once the pool is open. All output
/// goes to the sink of the latest submission.
scheduler_actor spawn_scheduler(caf::actor_system& system, const engine_options& options,
                                cache_manager_actor cache_manager);

}  // namespace troupe
