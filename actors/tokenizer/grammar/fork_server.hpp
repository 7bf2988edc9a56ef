// Starts processes that run code of this program, without a program file to execute.
#pragma once

#include <functional>
#include <mutex>
#include <utility>

namespace troupe::tokenizer {

/// Owns one end of a local connection.
class local_socket {
public:
  /// `type` is as for `socketpair`. Throws `std::system_error`.
  static std::pair<local_socket, local_socket> make_pair(int type);

  local_socket() = default;
  explicit local_socket(int descriptor) : descriptor_(descriptor) {}
  local_socket(local_socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  local_socket& operator=(local_socket other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~local_socket();

  int descriptor() const { return descriptor_; }
  /// Whether either end has been closed. It may be called in a signal handler.
  bool is_hung_up() const;

private:
  int descriptor_ = -1;
};

/// A copy of this process, made while that is still small, which copies itself on request. So a new
/// process takes a millisecond, and shares what the server has prepared.
///
/// The copies have one thread, and the locks of all others stay as they were. They may compute and
/// allocate, but must not touch CAF, CUDA or the log. They hold no file of this process, are not
/// its children, and end when their sockets are closed.
class fork_server {
public:
  using task = std::function<void(const local_socket& link)>;
  /// Runs in the server, and returns what the new process is to do.
  using preparation = std::function<task(char kind)>;

  /// `name` is the literal that `top` shows. Throws `std::system_error`, as does `start`.
  fork_server(const char* name, preparation prepare);

  /// Hands `link` to a new process. If none can be made, the link is closed. Any thread may call
  /// it.
  void start(char kind, local_socket link);

private:
  void fork_anew();

  const char* name_;
  preparation prepare_;
  std::mutex mutex_;
  local_socket requests_;
};

}  // namespace troupe::tokenizer
