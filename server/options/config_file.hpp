// The file of --config: the flat YAML that SGLang takes, with the flags' names as keys.
#pragma once

#include <string>
#include <vector>

namespace troupe::server {

struct config_entry {
  std::string key;
  std::vector<std::string> values;  ///< Several for a list, and none for null.
  int line = 0;
};

/// Each value is a scalar on one line, or a list of those. Throws `failure` with the line's number,
/// and never its text, which may hold an API key.
std::vector<config_entry> parse_config(const std::string& text);

}  // namespace troupe::server
