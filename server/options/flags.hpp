// Our own flags: one table serves the command line, the config file, --help and /server_info.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/server/json/writer.hpp"
#include "troupe/server/options/server_options.hpp"

namespace troupe::server {

/// What a list in a config file means for a flag.
enum class list_use : std::uint8_t {
  refused,
  joined,    ///< It is one value, with commas.
  repeated,  ///< Each item is added. The flag may be repeated on a command line too.
  skipped,   ///< The flag has no effect, and on a command line takes any number of values.
};

struct flag {
  /// Without dashes. The first is ours; the others are SGLang's and vLLM's for the same thing.
  std::vector<std::string_view> names;
  std::string value_name;  ///< Empty for a switch, which is set with "true" or "false".
  std::string_view help;
  /// Throws `failure` with what the value must be.
  std::function<void(std::string_view)> set;
  /// The present value as --help shows it, or an empty string.
  std::function<std::string()> show;
  /// Empty for a secret.
  std::function<void(json::writer&)> publish;
  list_use lists = list_use::refused;
  std::function<void()> clear;  ///< Of a repeated flag, before each source's first value.

  bool is_secret() const { return value_name == "KEY"; }
};

struct flag_group {
  std::string_view title;
  std::vector<flag> flags;
};

/// The flags read and write `options`.
std::vector<flag_group> flags_of(server_options& options);

std::vector<flag> flags_of(worker_options& options);

std::vector<flag> tier_flags(server_options& options);
std::vector<flag> speculation_flags(engine_options& engine);
std::vector<flag> kv_event_flags(kv_event_options& events);

bool parse_switch(std::string_view text);

/// Writes every option but the keys into the open object, with `_` for `-`.
void write_public_options(json::writer& out, server_options options);

/// SGLang's and vLLM's flags that have no counterpart here.
/// A flag that only picks an implementation adds a line to `notes`. One that would change results
/// or capacity is refused with the reason, unless its value says what Troupe does anyway.
std::vector<flag> foreign_flags(std::vector<std::string>& notes);

}  // namespace troupe::server
