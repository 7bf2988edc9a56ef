#pragma once

#include "troupe/config/support/json_file.hpp"

namespace troupe::families {

/// The angle by which each pair of a head's channels turns from one position to the next.
/// `usual_share` is the default of `partial_rotary_factor`; without one, the whole head must turn.
std::vector<float> read_rotary_frequencies(const json_file& file, std::int32_t head_size,
                                           std::optional<float> usual_share);

}  // namespace troupe::families
