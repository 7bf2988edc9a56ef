// The values that the engine's counts may take. `validate` and the server's flags both read this.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include "troupe/protocol/inner/drafts.hpp"

namespace troupe {

struct option_range {
  std::string_view name;  ///< As a flag, without the dashes.
  std::int32_t least = 1;
  std::int32_t most = std::numeric_limits<std::int32_t>::max();
};

inline constexpr option_range option_ranges[] = {
    {"chunked-prefill-size", 1, 1 << 16},
    {"context-length", 2},
    {"cpu-threads", 0, 1024},
    {"gpu-ids", 0, 1023},
    {"max-restarts", 0},
    {"max-running-requests", 1, 4096},
    {"max-samples", 1, 1 << 16},
    {"max-stop-strings", 0},
    {"mla-prefix-chunk-size", page_tokens, 1 << 20},
    {"remote-workers", 0, 256},
    {"speculative-num-steps", 1, max_drafts},
    {"tp-size", 1, 256},
    {"worker-port", 0, 65535},
};

/// A count that is not in the table must be positive.
constexpr option_range range_of(std::string_view name) {
  for (const auto& range : option_ranges) {
    if (range.name == name) {
      return range;
    }
  }
  return {name};
}

inline constexpr double least_mem_fraction = 0.01;
inline constexpr double least_hicache_ratio = 0.01;
inline constexpr double most_hicache_ratio = 1e4;

}  // namespace troupe
