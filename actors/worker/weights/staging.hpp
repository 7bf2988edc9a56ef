#pragma once

#include <array>

#include "troupe/actors/worker/weights/upload_queue.hpp"

namespace troupe::worker {

/// The way to the device while a model loads, and memory there in which tensors wait until an
/// operation has repacked them. All use of that memory goes through the queue.
class staging {
public:
  /// What one operation may need at the same time.
  enum slot : std::uint8_t { values, scales, zeros, converted, slot_count };

  explicit staging(kernels::backend& on) : device(on), queue(on) {}

  std::byte* room(slot which, std::int64_t bytes) {
    auto& own = buffers_[which];
    if (bytes > own.capacity) {
      queue.finish();  // Queued operations may still use the old memory.
      own.memory.reset();
      own.memory = device.allocate(bytes);
      own.capacity = bytes;
    }
    own.holds = nullptr;
    return own.memory.get();
  }

  /// A copy of a tensor's bytes. Several windows of one tensor share an upload.
  const std::byte* copy_of(slot which, std::string_view bytes) {
    auto& own = buffers_[which];
    if (own.holds != bytes.data()) {
      queue.upload(room(which, std::ssize(bytes)), bytes);
      own.holds = bytes.data();
    }
    return own.memory.get();
  }

  kernels::backend& device;
  upload_queue queue;

private:
  struct buffer {
    kernels::memory memory{nullptr, nullptr};
    std::int64_t capacity = 0;
    const char* holds = nullptr;
  };

  std::array<buffer, slot_count> buffers_;
};

}  // namespace troupe::worker
