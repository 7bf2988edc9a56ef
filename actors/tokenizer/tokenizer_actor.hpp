// The tokenizer actor: prompts to validated token sequences, and tokens back to streams of text.
#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/protocol/inner/actors.hpp"

namespace troupe {

/// Loads the vocabulary before it spawns anything, and throws `failure` if a file is missing or
/// damaged. With `load_format::dummy` and no tokenizer files it serves token ids alone.
/// Until `open_tokenizer`, the actor answers `generate_request` with `errc::unavailable`.
tokenizer_actor spawn_tokenizer(caf::actor_system& system, const engine_options& options,
                                const model_config& model, scheduler_actor scheduler);

}  // namespace troupe
