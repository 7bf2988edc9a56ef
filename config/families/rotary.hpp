#pragma once

#include "troupe/config/families/model_spec.hpp"
#include "troupe/config/support/json_file.hpp"

namespace troupe::families {

/// `usual_share` is the default of `partial_rotary_factor`; without one, the whole head must turn.
rotary_spec read_rotary(const json_file& file, std::int32_t head_size,
                        std::optional<float> usual_share);

}  // namespace troupe::families
