#pragma once

#include <cstdint>

#include "troupe/config/engine_options.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe {

/// An audit recounts the whole cache, so auditing every step is for simulations.
enum class cache_audits : std::uint8_t { on_flush, every_step };

/// The actor that owns the prefix cache and turns plans into batches for the workers that
/// `open_pool` names, of which the first reports results. It serves once it has answered that.
cache_manager_actor spawn_cache_manager(caf::actor_system& system, const engine_options& options,
                                        cache_audits audits = cache_audits::on_flush);

}  // namespace troupe
