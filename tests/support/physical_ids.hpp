// Physical ids without a translator, made from their bytes as a deserialised batch's are.
#pragma once

#include <bit>

#include "troupe/protocol/inner/ids.hpp"

namespace troupe::testing {

inline physical_page page_at(std::uint32_t index) {
  return std::bit_cast<physical_page>(index);
}

inline physical_state state_at(std::uint32_t index) {
  return std::bit_cast<physical_state>(index);
}

}  // namespace troupe::testing
