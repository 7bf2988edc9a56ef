#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace troupe {

/// Shows progress in bytes on standard error: a bar on a terminal, elsewhere a log line now and
/// then.
class progress_bar {
public:
  progress_bar(std::string label, std::int64_t total_bytes, bool visible);
  progress_bar(const progress_bar&) = delete;
  progress_bar& operator=(const progress_bar&) = delete;
  ~progress_bar();

  void advance(std::int64_t bytes);

private:
  std::string label_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  bool visible_;
  bool on_terminal_;
  std::chrono::steady_clock::time_point next_report_;
};

}  // namespace troupe
