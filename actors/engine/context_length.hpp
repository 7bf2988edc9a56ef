#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/protocol/inner/plan.hpp"

namespace troupe::engine {

/// The length that the options ask for, or else the model's. Throws if it exceeds the model's.
std::int32_t wanted_context_length(const engine_options& options, const model_config& model);

/// The length that is served. A default shrinks to what the pool holds; one that was asked for and
/// does not fit throws.
std::int32_t served_context_length(const engine_options& options, const model_config& model,
                                   const pool_opened& pool);

/// The length that a later pool holds, up to that of the first. Throws if that is too little for
/// an ordinary chat.
std::int32_t context_length_after_restart(std::int32_t first_length, const pool_opened& pool);

}  // namespace troupe::engine
