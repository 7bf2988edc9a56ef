// Keeps memory busy until the routing is known, with the experts that every token picks.
#pragma once

#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/moe.hpp"

namespace troupe::kernels::cuda {

/// The first blocks of a two-dimensional grid share out the prefetch.
__device__ inline void prefetch_shared_experts(const moe_weights& weights) {
  constexpr int blocks = 128;
  const auto& shape = weights.shape;
  const int block = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  const auto prefetch = [&](const weight_matrix& weight, int expert_rows) {
    const std::int64_t expert_bytes = expert_rows * weight.row_bytes;
    const std::int64_t bytes = shape.shared * expert_bytes;
    const std::int64_t share = round_up(ceil_div(bytes, blocks), 128);
    if (const std::int64_t first = block * share; first < bytes) {
      prefetch_to_l2(weight.data + shape.routed * expert_bytes + first, min(share, bytes - first));
    }
  };
  if (threadIdx.x == 0 && block < blocks) {
    prefetch(weights.gate_up, weights.activation.halves() * shape.inner);
    prefetch(weights.down, shape.hidden);
  }
}

}  // namespace troupe::kernels::cuda
