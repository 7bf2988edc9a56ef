#include "troupe/actors/worker/tiers/task_queue.hpp"

#include <atomic>
#include <csignal>
#include <future>

namespace troupe::worker {

task_queue::task_queue(std::int32_t threads) {
  while (std::ssize(threads_) < threads) {
    threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
}

void task_queue::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  posted_.notify_one();
}

void task_queue::serve(const std::stop_token& stop) {
  // A file above the process's limit must fail its write, and not end the process.
  sigset_t too_large;
  sigemptyset(&too_large);
  sigaddset(&too_large, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &too_large, nullptr);

  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !tasks_.empty(); }) && !stop.stop_requested()) {
    const auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

void for_each_in_parallel(std::int64_t count, const std::function<void(std::int64_t)>& work) {
  constexpr std::int64_t most_threads = 6;
  std::atomic<std::int64_t> next = 0;
  const auto take_turns = [&] {
    for (auto index = next++; index < count; index = next++) {
      work(index);
    }
  };
  std::vector<std::future<void>> helpers;
  while (std::ssize(helpers) + 1 < std::min(count, most_threads)) {
    // Deferred only if no thread can be started, which leaves its turns to the others.
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, take_turns));
  }
  take_turns();
  for (auto& helper : helpers) {
    helper.get();
  }
}

}  // namespace troupe::worker
