// The bounds of speculation. A chain is a decode's own token followed by its drafts.
#pragma once

#include <cstdint>

#include "troupe/protocol/ids.hpp"

namespace troupe {

inline constexpr std::int32_t max_chain_tokens = 8;
inline constexpr std::int32_t max_drafts = max_chain_tokens - 1;
/// Of all chains in one batch. Every layer with a state keeps this many rows of its inputs.
inline constexpr std::int32_t max_batch_chain_tokens = 256;

/// Stands for a draft that the model's draft head makes on the device.
inline constexpr token_id head_draft = -1;

}  // namespace troupe
