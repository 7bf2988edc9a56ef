#pragma once

#include "troupe/config/engine_options.hpp"

namespace troupe {

/// Reads the config, the tokenizer and the chat template as a start would, and throws the `failure`
/// that would end it. For a caller who has yet to fetch the weights.
void check_all_but_weights(const engine_options& options);

}  // namespace troupe
