// What a start can settle or refuse before the weights load.
#pragma once

#include "troupe/config/engine_options.hpp"
#include "troupe/config/model_config.hpp"

namespace troupe {

/// Reads the config, the tokenizer and the chat template as a start would, and throws the `failure`
/// that would end it. For a caller who has yet to fetch the weights.
void check_all_but_weights(const engine_options& options);

/// The length that the options ask for, or else the model's. Throws if it exceeds the model's.
std::int32_t wanted_context_length(const engine_options& options, const model_config& model);

/// Replaces an automatic device by the one that this host's ranks will use, unless every rank is
/// remote. Throws `failure` if the host has a GPU whose driver does not work.
void settle_device(engine_options& options);

}  // namespace troupe
