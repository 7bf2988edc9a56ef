#pragma once

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <sys/types.h>

namespace troupe::engine {

/// A program that this process started, and that does not outlive this object.
class child_process {
public:
  /// `arguments[0]` is looked up in PATH. The child gets this process's environment, which
  /// `variables` ("NAME=value") override, and no open file but the standard three. It is in a
  /// process group of its own, so that a Ctrl-C reaches only the parent, which may want to drain
  /// first.
  child_process(std::vector<std::string> arguments, std::vector<std::string> variables);
  child_process(const child_process&) = delete;
  child_process& operator=(const child_process&) = delete;
  /// Kills the child and waits for it, so its device memory is free afterwards.
  ~child_process();

  /// How it ended, such as "exited with status 1", if it has.
  std::optional<std::string> poll();

private:
  pid_t pid_ = 0;
  std::optional<std::string> ending_;
  /// Starts the child, then idles. Linux sends the child's parent-death signal when this thread
  /// ends, not the process, so it must live as long as this object.
  std::jthread parent_;
};

}  // namespace troupe::engine
