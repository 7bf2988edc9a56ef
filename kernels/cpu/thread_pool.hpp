#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace troupe::kernels::cpu {

/// Runs loops on a fixed set of threads, of which the caller is one.
class thread_pool {
public:
  explicit thread_pool(std::int32_t threads);
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool();

  std::int32_t size() const { return static_cast<std::int32_t>(helpers_.size()) + 1; }

  /// Calls `body(i)` for each i below `count`, and returns when all have returned. The caller
  /// never waits for a helper that has not begun, so a busy machine costs no more than its share.
  /// `body` must not throw or start another loop.
  void for_each(std::int32_t count, const std::function<void(std::int32_t)>& body);

private:
  void help();
  void run_items();

  // Each counter has its own cache line, so that threads which spin on one do not slow the others.
  alignas(64) std::atomic<std::int32_t> unclaimed_ = 0;
  std::int32_t count_ = 0;
  const std::function<void(std::int32_t)>* body_ = nullptr;
  alignas(64) std::atomic<std::int32_t> unfinished_ = 0;
  alignas(64) std::atomic<std::uint32_t> loops_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> helpers_;
};

}  // namespace troupe::kernels::cpu
