// Picks one token's experts, with one warp.
#pragma once

#include <cfloat>

#include "troupe/kernels/cuda/warp.cuh"
#include "troupe/kernels/moe.hpp"

namespace troupe::kernels::cuda {

static_assert(moe_max_active_experts <= warp_size, "each lane holds one pick");

struct alignas(8) expert_score {
  std::uint32_t key;  ///< Ordered as the biased scores are. Zero once the expert is picked.
  float score;
};

/// NaN ranks below every number but above a picked expert, so the picks are valid regardless.
__device__ inline expert_score rank_expert(float score, float bias) {
  constexpr std::uint32_t sign = 0x80000000U;
  const std::uint32_t bits = __float_as_uint(fmaxf(score + bias, -FLT_MAX));
  return {(bits & sign) != 0 ? ~bits : bits | sign, score};
}

struct weighted_expert {
  int expert;
  float weight;
};

/// Returns pick l in lane l: the routed experts, best first, and then the shared ones. `scores` is
/// [routed] in shared memory, and is used up.
__device__ inline weighted_expert pick_experts(expert_score* scores, const moe_weights& weights) {
  const auto& shape = weights.shape;
  const int lane = static_cast<int>(threadIdx.x) % warp_size;
  int picked = shape.routed + lane - shape.top_k;
  for (int slot = 0; slot < shape.top_k; ++slot) {
    std::uint32_t best_key = 0;
    int best = 0;
#pragma unroll 8
    for (int first = 0; first < shape.routed; first += warp_size) {
      const std::uint32_t key = first + lane < shape.routed ? scores[first + lane].key : 0;
      best = key > best_key ? first + lane : best;
      best_key = max(key, best_key);
    }
    const bool leads = best_key == __reduce_max_sync(all_lanes, best_key);
    const int winner = __reduce_min_sync(all_lanes, leads ? best : shape.routed);
    if (winner % warp_size == lane) {
      scores[winner].key = 0;
    }
    picked = lane == slot ? winner : picked;
  }
  const bool routed = lane < shape.top_k;
  const float score = routed ? scores[picked].score : 0;
  const float total = weights.renormalize ? warp_sum(score) + 1e-20F : 1;
  return {picked, routed ? weights.scale * score / total : 1};
}

}  // namespace troupe::kernels::cuda
