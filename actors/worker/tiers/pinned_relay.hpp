// Copies between the device and host memory that is not pinned.
#pragma once

#include "troupe/kernels/side_stream.hpp"
#include "troupe/protocol/inner/batch.hpp"

namespace troupe::worker {

/// Bytes that are neighbours on both sides.
struct byte_run {
  std::byte* device = nullptr;
  std::byte* host = nullptr;
  std::int64_t bytes = 0;
};

/// Passes the runs through a pinned `buffer`, and returns when they have arrived.
///
/// The driver could copy them itself, but would launch no kernel until it had faulted their pages
/// in and filled them. Here several threads do that, since one falls behind the pool's evictions.
void relay(kernels::side_stream& stream, std::span<std::byte> buffer,
           std::span<const byte_run> runs, copy_direction direction);

}  // namespace troupe::worker
