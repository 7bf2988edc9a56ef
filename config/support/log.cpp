#include "troupe/config/support/log.hpp"

#include <array>
#include <mutex>
#include <string>

#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "troupe/config/support/standard_error.hpp"

namespace troupe::log {
namespace {

class standard_error_sink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t formatted;
    formatter_->format(message, formatted);
    std::string line(formatted.data(), formatted.size());
    if (on_terminal_ && message.level >= spdlog::level::warn) {
      line.insert(message.color_range_end, "\x1b[m");
      line.insert(message.color_range_start,
                  message.level == spdlog::level::warn ? "\x1b[1;33m" : "\x1b[1;31m");
    }
    standard_error::write(std::move(line));
  }

  void flush_() override {}

  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
};

spdlog::logger& logger() {
  static const auto instance = [] {
    auto found = spdlog::get("troupe");
    if (!found) {
      found = spdlog::create<standard_error_sink>("troupe");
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

std::int64_t dropped_lines() {
  return standard_error::dropped();
}

void await_reader() {
  standard_error::flush(std::chrono::seconds(30));
}

}  // namespace troupe::log
