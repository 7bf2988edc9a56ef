// Copies between the device and host memory that is not pinned.
#pragma once

#include <vector>

#include "troupe/kernels/side_stream.hpp"
#include "troupe/protocol/inner/batch.hpp"

namespace troupe::worker {

/// Bytes that are neighbours on both sides.
struct byte_run {
  std::byte* device = nullptr;
  std::byte* host = nullptr;
  std::int64_t bytes = 0;
};

/// The driver could make such a copy itself, but launches no kernel until it has faulted the pages
/// in and filled them. So it sees only a pinned buffer, and the rest is done here: on several
/// threads, since one would fall behind the pool's evictions.
class pinned_relay {
public:
  pinned_relay(kernels::side_stream& stream, std::int64_t buffer_bytes);

  /// Returns when the bytes have arrived.
  void copy(std::span<const byte_run> runs, copy_direction direction);

private:
  /// A huge page, so that two threads seldom fault the same one.
  static constexpr std::int64_t most_piece_bytes = std::int64_t{2} << 20;

  struct piece {
    byte_run ends;
    std::byte* buffered = nullptr;
  };

  void pass_to_host(std::span<const piece> load);
  void pass_to_device(std::span<const piece> load);

  kernels::side_stream& stream_;
  std::vector<std::byte> buffer_;
  std::shared_ptr<void> pin_ = stream_.pin(buffer_);
};

}  // namespace troupe::worker
