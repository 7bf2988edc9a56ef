// Sizes as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace troupe {

/// Reads "4096", "24MiB", "1.5 GiB" or "2GB". KB, MB, GB and TB are decimal; a bare K, M, G or T is
/// binary. Throws `failure` on anything else.
std::int64_t parse_byte_size(std::string_view text);

/// Such as "41.4 MiB".
std::string format_byte_size(std::int64_t bytes);

}  // namespace troupe
