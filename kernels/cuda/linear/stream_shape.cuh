// Chooses the size of the blocks of a kernel that has a `weight_stream`.
#pragma once

#include <algorithm>

#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {

struct stream_needs {
  int warp_bytes;  ///< Of dynamic shared memory.
  /// The kernel's launch bounds, which leave it registers enough.
  int most_warps;
  int least_blocks;

  constexpr int most_threads() const { return most_warps * warp_size; }

  launch_shape shape(dim3 blocks, int warps) const {
    return {blocks, dim3(warps * warp_size), static_cast<std::size_t>(warps * warp_bytes)};
  }
};

/// The blocks of that many warps that one multiprocessor holds. One that is alone must leave room
/// for the next kernel to start.
inline int resident_blocks(const context& on, const stream_needs& needs, int warps) {
  constexpr int other_bytes = 1152;  // The driver's, and a little static memory.
  const auto room = static_cast<int>(on.properties().sharedMemPerMultiprocessor);
  const int bytes = warps * needs.warp_bytes + other_bytes;
  return bytes > room * 5 / 6
             ? 0
             : std::min(room / bytes, needs.most_warps * needs.least_blocks / warps);
}

/// The last wave of blocks takes as long as any other unless it has loads enough under way, so this
/// gives it the most busy warps. Several waves need three blocks on a multiprocessor, to fill each
/// other's gaps.
inline launch_shape fullest_shape(const context& on, const stream_needs& needs, dim3 blocks,
                                  int steps) {
  const auto count = static_cast<int>(blocks.x * blocks.y);
  int best = 2;
  int most_busy = 0;
  for (int warps = 4; warps <= needs.most_warps; warps += 2) {
    const int resident = resident_blocks(on, needs, warps);
    const int wave = resident * on.multiprocessors();
    if (wave >= count || resident >= (warps > 4 ? 3 : 1)) {
      const int busy = ((count - 1) % wave + 1) * steps / ceil_div(steps, warps);
      best = busy > most_busy ? warps : best;
      most_busy = std::max(busy, most_busy);
    }
  }
  return needs.shape(blocks, best);
}

}  // namespace troupe::kernels::cuda
