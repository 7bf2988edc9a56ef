#include "troupe/config/support/log.hpp"

#include <array>
#include <string>

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

namespace troupe::log {
namespace {

spdlog::logger& logger() {
  static const auto instance = [] {
    auto found = spdlog::get("troupe");
    if (!found) {
      found = spdlog::stderr_color_mt("troupe");
      found->set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$: %v");
    }
    return found;
  }();
  return *instance;
}

spdlog::level::level_enum to_spdlog(level severity) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                              spdlog::level::err};
  return levels.at(static_cast<std::size_t>(severity));
}

}  // namespace

void set_level(level lowest) {
  logger().set_level(to_spdlog(lowest));
}

void write(level severity, std::string_view line) {
  std::string escaped;
  for (const char character : line) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || code == 0x7f) {
      escaped += fmt::format("\\x{:02x}", code);
    } else {
      escaped += character;
    }
  }
  logger().log(to_spdlog(severity), spdlog::string_view_t(escaped));
}

}  // namespace troupe::log
