#include "troupe/kernels/cpu/thread_pool.hpp"

namespace troupe::kernels::cpu {
namespace {

/// Loops follow each other within microseconds, far less than a wake-up takes; so spin first.
template <class T>
void wait_for_change(const std::atomic<T>& value, T old) {
  constexpr int spins = 1000;
  for (int spin = 0; spin < spins && value.load(std::memory_order_relaxed) == old; ++spin) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  value.wait(old);
}

}  // namespace

thread_pool::thread_pool(std::int32_t threads) {
  for (std::int32_t helper = 1; helper < threads; ++helper) {
    helpers_.emplace_back([this] { help(); });
  }
}

thread_pool::~thread_pool() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
}

void thread_pool::for_each(std::int32_t count, const std::function<void(std::int32_t)>& body) {
  if (count <= 1 || helpers_.empty()) {
    for (std::int32_t item = 0; item < count; ++item) {
      body(item);
    }
    return;
  }
  body_ = &body;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  ++loops_;
  loops_.notify_all();
  run_items();
  while (const auto left = unfinished_.load()) {
    wait_for_change(unfinished_, left);
  }
}

void thread_pool::help() {
  for (auto seen = loops_.load(); !stopping_; seen = loops_.load()) {
    run_items();
    wait_for_change(loops_, seen);
  }
}

void thread_pool::run_items() {
  // A claimed item keeps its loop open, so `body_` and `count_` are read only after a claim.
  std::int32_t done = 0;
  for (auto left = unclaimed_--; left > 0; left = unclaimed_--, ++done) {
    (*body_)(count_ - left);
  }
  if (done > 0 && (unfinished_ -= done) == 0) {
    unfinished_.notify_one();
  }
}

}  // namespace troupe::kernels::cpu
