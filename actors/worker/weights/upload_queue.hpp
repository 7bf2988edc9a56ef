#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "troupe/kernels/backend.hpp"
#include "troupe/kernels/cpu/thread_pool.hpp"

namespace troupe::worker {

/// Carries the bytes of mapped files to a device, in batches. Several threads read a batch into
/// pinned memory while the device takes the one before it. The device meets uploads and operations
/// in the order of their calls, by `finish` at the latest.
class upload_queue {
public:
  /// Writes `count` rows, from `first` on, to `into`. It runs on any thread, and must not throw.
  using row_reader = std::function<void(std::byte* into, std::int64_t first, std::int64_t count)>;

  static constexpr std::int64_t usual_batch_bytes = 32 << 20;

  explicit upload_queue(kernels::backend& device, std::int64_t batch_bytes = usual_batch_bytes);

  /// A row must fit in a batch.
  void upload(void* to, std::int64_t rows, std::int64_t row_bytes, const row_reader& read);
  /// `bytes` lie in a `model_files`, and leave the resident set once they are read.
  void upload(void* to, std::string_view bytes);
  /// `operation` queues work on the device.
  void then(std::function<void()> operation);

  /// Returns when the device has done all of it.
  void finish();

private:
  void send_batch();

  kernels::backend& device_;
  std::int64_t batch_bytes_;
  std::vector<std::function<void()>> reads_;  ///< Of this batch, as are the next two.
  std::vector<std::function<void()>> operations_;
  std::int64_t filled_bytes_ = 0;
  kernels::memory filling_{nullptr, nullptr};
  kernels::memory in_flight_{nullptr,
                             nullptr};  ///< The last batch, which the device may be taking.
  kernels::cpu::thread_pool readers_;
};

}  // namespace troupe::worker
