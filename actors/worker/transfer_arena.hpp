#pragma once

#include <memory>
#include <vector>

#include "troupe/kernels/backend.hpp"
#include "troupe/protocol/inner/batch.hpp"

namespace troupe::worker {

/// An array at the same offset on both sides of a transfer.
template <class T>
struct paired {
  T* host = nullptr;
  T* device = nullptr;
};

/// Carries all of a step's small arrays to or from the device in one copy.
///
/// Each step in flight has host memory of its own. They share the device's, which stream order
/// protects; so the same sequence of sizes gives the same device addresses, as graphs need.
class transfer_arena {
public:
  transfer_arena(kernels::backend& device, std::int64_t capacity)
      : device_(device), capacity_(capacity), on_device_(device.allocate(capacity)) {
    for (std::int32_t step = 0; step < max_steps_in_flight; ++step) {
      staging_.push_back(device.allocate_staging(capacity));
    }
  }

  /// Takes back the host memory of the step `max_steps_in_flight` ago.
  void begin_step() {
    current_ = (current_ + 1) % staging_.size();
    used_ = 0;
  }

  template <class T>
  paired<T> take(std::int64_t count) {
    const auto offset = used_;
    used_ += kernels::round_up(count * static_cast<std::int64_t>(sizeof(T)), alignment);
    TROUPE_ENSURE(used_ <= capacity_);
    return {reinterpret_cast<T*>(host() + offset), reinterpret_cast<T*>(on_device_.get() + offset)};
  }

  template <class T>
  kernels::mirrored<T> put(const std::vector<T>& values) {
    const auto place = take<T>(std::ssize(values));
    std::uninitialized_copy(values.begin(), values.end(), place.host);
    return {{place.host, values.size()}, place.device};
  }

  /// For an operation that changes a table of this arena on the device.
  template <class T>
  T* writable(const T* on_device) const {
    return reinterpret_cast<T*>(on_device_.get() +
                                (reinterpret_cast<const std::byte*>(on_device) - on_device_.get()));
  }

  void upload() { device_.upload(on_device_.get(), host(), used_); }
  void download() { device_.download(host(), on_device_.get(), used_); }

  static constexpr std::int64_t alignment = 16;

private:
  std::byte* host() const { return staging_[current_].get(); }

  kernels::backend& device_;
  std::int64_t capacity_;
  kernels::memory on_device_;
  std::vector<kernels::memory> staging_;
  std::size_t current_ = 0;
  std::int64_t used_ = 0;
};

}  // namespace troupe::worker
