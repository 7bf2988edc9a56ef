// Reading and writing one head's journal (kernels/kda_journal.hpp).
#pragma once

#include "troupe/kernels/cuda/kda/token_step.cuh"

namespace troupe::kernels::cuda::kda {

/// What a warp's `state_rows` lack.
class noted_updates {
public:
  /// Only starts the loads.
  __device__ void load(const kda_update* updates, int count) {
    static_assert(warp_size == 2 * rows_per_warp);
    const int lane = threadIdx.x % warp_size;
    const int row = state_rows::first_row() + lane % rows_per_warp;
    count_ = count;
#pragma unroll
    for (int at = 0; at < journal_updates; ++at) {
      if (at < count) {
        factors_[at] = __ldcg((lane < rows_per_warp ? updates[at].decay : updates[at].key) + row);
        deltas_[at] = __ldcg(reinterpret_cast<const float4*>(updates[at].delta) + lane);
      }
    }
  }

  __device__ void replay(state_rows& state) const {
#pragma unroll
    for (int at = 0; at < journal_updates; ++at) {
      if (at < count_) {
        state.repeat(factors_[at], deltas_[at]);
      }
    }
  }

private:
  int count_;
  float factors_[journal_updates];  ///< As `state_rows::repeat` takes them.
  float4 deltas_[journal_updates];
};

/// By one thread.
__device__ inline void prefetch_updates(const kda_update* updates, int count) {
  if (count > 0) {
    prefetch_to_l2(updates, count * sizeof(kda_update));
  }
}

/// By one warp.
__device__ inline void note_update(kda_update& update, const token_vectors& token, float4 delta) {
  const int lane = threadIdx.x % warp_size;
  reinterpret_cast<float4*>(update.decay)[lane] = token.gates[0].lanes[lane];
  reinterpret_cast<float4*>(update.key)[lane] = token.qkv[1].lanes[lane];
  reinterpret_cast<float4*>(update.delta)[lane] = delta;
}

}  // namespace troupe::kernels::cuda::kda
