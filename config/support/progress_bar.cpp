#include "troupe/config/support/progress_bar.hpp"

#include <algorithm>

#include <unistd.h>

#include "troupe/config/support/byte_size.hpp"
#include "troupe/config/support/log.hpp"
#include "troupe/config/support/standard_error.hpp"

namespace troupe {

progress_bar::progress_bar(std::string label, std::int64_t total_bytes, bool visible)
    : label_(std::move(label)),
      total_(std::max<std::int64_t>(total_bytes, 1)),
      visible_(visible),
      on_terminal_(isatty(STDERR_FILENO) != 0) {}

progress_bar::~progress_bar() {
  if (visible_ && on_terminal_) {
    standard_error::write("\r\x1b[K");  // Erases the bar.
  }
}

void progress_bar::advance(std::int64_t bytes) {
  done_ = std::min(done_ + bytes, total_);
  const auto now = std::chrono::steady_clock::now();
  if (!visible_ || now < next_report_) {
    return;
  }
  next_report_ = now + std::chrono::milliseconds(on_terminal_ ? 100 : 5000);
  const auto figures = fmt::format("{}% of {}", 100 * done_ / total_, format_byte_size(total_));
  if (on_terminal_) {
    constexpr int width = 30;
    const std::string filled(width * done_ / total_, '#');
    standard_error::write(fmt::format("\r{} [{:<{}}] {}\x1b[K", label_, filled, width, figures));
  } else {
    log::info("{}: {}", label_, figures);
  }
}

}  // namespace troupe
