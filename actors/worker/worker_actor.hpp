#pragma once

#include "troupe/config/worker_site.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe {

/// Spawns a worker on a thread of its own. It gets its settings, then loads the model, then is
/// bound. A batch that it refuses, or a device error, ends it.
worker_actor spawn_worker(caf::actor_system& system, const worker_site& site);

}  // namespace troupe
