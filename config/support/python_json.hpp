// Python writes JSON that simdjson does not read, and so do models that learnt from it.
#pragma once

#include <string>
#include <string_view>

namespace troupe {

/// The bytes of the JSON string that `text` starts with, or all if it is not closed.
std::size_t json_string_size(std::string_view text);

/// With integers beyond 64 bits as reals. transformers writes 10^30
/// in full for "no limit".
std::string standard_json(std::string_view text);

/// With integers beyond 64 bits as strings, for where each digit counts.
std::string quote_long_integers(std::string_view text);

}  // namespace troupe
