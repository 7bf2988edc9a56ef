// Copies between a device and its host that run beside a back end's stream.
#pragma once

#include <span>

#include "troupe/kernels/backend.hpp"

namespace troupe::kernels {

/// Errors are thrown as `failure`. It must not outlive its back end.
class side_stream {
public:
  /// Blocks, on any thread, until the back end's stream has reached the place of this mark.
  using mark = std::function<void()>;

  side_stream() = default;
  side_stream(const side_stream&) = delete;
  side_stream& operator=(const side_stream&) = delete;
  virtual ~side_stream() = default;

  /// Whether the device's memory is another than the host's.
  virtual bool has_own_memory() const = 0;

  /// Behind all that the back end has queued. Call it on the back end's thread.
  virtual mark place_mark() = 0;

  // One other thread copies. A copy may return before it has run. If its host memory is not pinned,
  // the back end's launches wait for it.
  virtual void copy(void* to, const void* from, std::int64_t bytes) = 0;
  virtual void synchronize() = 0;

  /// Makes copies within this host memory fast, if it can, for as long as the result lives. No copy
  /// may cross its ends. Any thread may call it, but the back end's launches wait meanwhile.
  virtual std::shared_ptr<void> pin(std::span<std::byte> host) = 0;
};

std::unique_ptr<side_stream> make_side_stream(backend& device);
/// `device` is a CUDA back end.
std::unique_ptr<side_stream> make_cuda_side_stream(backend& device);

}  // namespace troupe::kernels
