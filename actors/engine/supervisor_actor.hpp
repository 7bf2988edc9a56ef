#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe::engine {

// clang-format off
using supervisor_actor = compat::typed_actor<
    caf::result<model_info>(await_ready),
    caf::result<engine_health>(get_health),
    caf::result<void>(heartbeat),
    caf::result<void>(group_lost),
    caf::result<void>(supervision_tick)>;
// clang-format on

/// The actors that stay when the workers are replaced.
struct lasting_actors {
  tokenizer_actor tokenizer;
  scheduler_actor scheduler;
  cache_manager_actor cache_manager;
};

/// Carries out what a `supervisor` decides: it starts the workers, opens the pool and the tokenizer
/// on them, and does so again when they fail. If it gives up, it quits with the cause.
supervisor_actor spawn_supervisor(caf::actor_system& system, const engine_options& options,
                                  const model_config& model, const lasting_actors& others);

}  // namespace troupe::engine
