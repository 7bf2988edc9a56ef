#include "troupe/config/support/standard_error.hpp"

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

namespace troupe::standard_error {
namespace {

constexpr std::size_t max_queued_bytes = std::size_t{1} << 20U;

std::atomic<std::int64_t> dropped_texts = 0;

/// Blocks for as long as the reader takes.
void write_fully(std::string_view text) {
  while (!text.empty()) {
    if (const auto written = ::write(STDERR_FILENO, text.data(), text.size()); written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      ++dropped_texts;
      return;
    }
  }
}

class background_writer {
public:
  background_writer() {
    std::thread([this] { write_forever(); }).detach();
    const auto flush_briefly = [] { standard_error::flush(std::chrono::seconds(1)); };
    std::atexit(flush_briefly);
    std::at_quick_exit(flush_briefly);
  }

  void add(std::string text) {
    const std::scoped_lock lock(mutex_);
    queued_bytes_ += text.size();
    queue_.push_back(std::move(text));
    while (queued_bytes_ > max_queued_bytes && queue_.size() > 1) {
      take_oldest();
      ++gap_;
      ++dropped_texts;
    }
    changed_.notify_all();
  }

  void flush(std::chrono::seconds patience) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, patience, [this] { return queue_.empty() && !writing_; });
  }

private:
  std::string take_oldest() {
    auto text = std::move(queue_.front());
    queue_.pop_front();
    queued_bytes_ -= text.size();
    return text;
  }

  [[noreturn]] void write_forever() {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // SIGPIPE would end the host program.
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      const auto text = gap_ > 0 ? fmt::format("[{} lines were dropped: the log was not read]\n",
                                               std::exchange(gap_, 0))
                                 : take_oldest();
      writing_ = true;
      lock.unlock();
      write_fully(text);
      lock.lock();
      writing_ = false;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> queue_;
  std::size_t queued_bytes_ = 0;
  std::int64_t gap_ = 0;  ///< The texts that were dropped just before the queue's first.
  bool writing_ = false;
};

/// Null for a regular file. Never destroyed, since its thread may be stuck in a write.
background_writer* writer() {
  static auto* const instance = [] {
    struct stat file {};
    return fstat(STDERR_FILENO, &file) == 0 && S_ISREG(file.st_mode) ? nullptr
                                                                     : new background_writer;
  }();
  return instance;
}

}  // namespace

void write(std::string text) {
  if (writer() != nullptr) {
    writer()->add(std::move(text));
  } else {
    write_fully(text);
  }
}

void flush(std::chrono::seconds patience) {
  if (writer() != nullptr) {
    writer()->flush(patience);
  }
}

std::int64_t dropped() {
  return dropped_texts;
}

}  // namespace troupe::standard_error
