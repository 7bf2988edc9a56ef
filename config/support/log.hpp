// Troupe's log. It goes to the spdlog logger named "troupe", which a host may register first to
// redirect it; otherwise to standard error, without ever waiting for the reader.
#pragma once

#include <cstdint>
#include <string_view>

#include <fmt/core.h>

namespace troupe::log {

enum class level : std::uint8_t { debug, info, warning, error };

void set_level(level lowest);

/// Writes one line. Control characters are escaped, so that users' text cannot forge another.
void write(level severity, std::string_view line);

/// The lines that standard error did not take, because it was closed or not read.
std::int64_t dropped_lines();

/// For a program that is about to end with an error: gives a slow reader of standard error half a
/// minute to take the line that says why.
void await_reader();

template <class... Arguments>
void debug(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write(level::debug, fmt::vformat(format, fmt::make_format_args(arguments...)));
}

template <class... Arguments>
void info(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write(level::info, fmt::vformat(format, fmt::make_format_args(arguments...)));
}

template <class... Arguments>
void warning(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write(level::warning, fmt::vformat(format, fmt::make_format_args(arguments...)));
}

template <class... Arguments>
void error(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  write(level::error, fmt::vformat(format, fmt::make_format_args(arguments...)));
}

}  // namespace troupe::log
