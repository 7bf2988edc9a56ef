// Picks one token's experts, with one warp.
#pragma once

#include <cfloat>

#include "troupe/kernels/cuda/warp.cuh"
#include "troupe/kernels/moe.hpp"

namespace troupe::kernels::cuda {

static_assert(moe_max_active_experts <= warp_size, "each lane holds one pick");

/// A lane keeps the scores of `Each` experts in its registers, 32 apart. In the end lane l has
/// pick l: the routed experts, best first, and then the shared ones.
template <int Each>
class expert_picker {
public:
  static constexpr int most_experts = Each * warp_size;

  /// A warp's shared memory.
  struct alignas(16) workspace {
    /// A key, above the complement of its expert.
    std::uint64_t candidates[most_experts + 2 * warp_size];
    int winners[warp_size];
  };

  /// Reads only weights.
  __device__ explicit expert_picker(const moe_weights& weights) : weights_(weights) {
#pragma unroll
    for (int at = 0; at < Each; ++at) {
      biases_[at] = weights.bias != nullptr ? weights.bias[nearest_expert(at)] : 0;
    }
  }

  /// `from` has a logit for each row of the router.
  __device__ __forceinline__ void pick(const float* from, workspace& work) {
    const auto& shape = weights_.shape;
#pragma unroll
    for (int at = 0; at < Each; ++at) {
      logits_[at] = __ldcg(from + nearest_expert(at));
    }
    shared_logit_ = __ldcg(from + weights_.router.rows - 1);
    std::uint32_t keys[Each];
#pragma unroll
    for (int at = 0; at < Each; ++at) {
      // Adding the bias also turns -0 into 0.
      const float score = (is_softmax() ? logits_[at] : sigmoid(logits_[at])) + biases_[at];
      keys[at] = exists(at) ? key_of(score) : 0;
    }
    rank(list_candidates(keys, work), work);
    expert_ = is_routed() ? work.winners[lane()] : shape.routed + lane() - shape.top_k;
  }

  __device__ int expert() const {
    return expert_;
  }

  __device__ float shared_weight() const {
    return weights_.gates_shared() ? sigmoid(shared_logit_) : 1;
  }

  /// All lanes call it.
  __device__ __forceinline__ float weight() const {
    float logit = -INFINITY;
#pragma unroll
    for (int at = 0; at < Each; ++at) {
      const float held = __shfl_sync(all_lanes, logit_at(at), expert_ % warp_size);
      logit = is_routed() && expert_ / warp_size == at ? held : logit;
    }
    const float peak = __shfl_sync(all_lanes, logit, 0);
    const float score = is_softmax() ? __expf(logit - peak) : sigmoid(logit);
    float total = 1;
    if (weights_.renormalize) {
      total = warp_sum(score) + 1e-20F;
    } else if (is_softmax()) {
      float mass = 0;
#pragma unroll
      for (int at = 0; at < Each; ++at) {
        mass += exists(at) ? __expf(logit_at(at) - peak) : 0;
      }
      total = warp_sum(mass);
    }
    return is_routed() ? __fdividef(weights_.scale * score, total) : shared_weight();
  }

private:
  __device__ static int lane() {
    return static_cast<int>(threadIdx.x % warp_size);
  }
  __device__ static int expert_at(int at) {
    return at * warp_size + lane();
  }
  __device__ bool exists(int at) const {
    return expert_at(at) < weights_.shape.routed;
  }
  /// For loads, which the compiler would issue one after the other if each had a condition.
  __device__ int nearest_expert(int at) const {
    return min(expert_at(at), weights_.shape.routed - 1);
  }
  __device__ bool is_routed() const {
    return lane() < weights_.shape.top_k;
  }
  __device__ float logit_at(int at) const {
    return logits_[at] + (is_softmax() ? biases_[at] : 0);
  }
  __device__ bool is_softmax() const {
    return weights_.scoring == moe_scoring::softmax;
  }

  /// Ordered as the experts are to be picked. NaN ranks below every number but above 0, the key of
  /// an expert that does not exist, so the picks are valid regardless.
  __device__ static std::uint32_t key_of(float score) {
    constexpr std::uint32_t sign = 0x80000000U;
    const std::uint32_t bits = __float_as_uint(fmaxf(score, -FLT_MAX));
    return (bits & sign) != 0 ? ~bits : bits | sign;
  }

  /// The lanes form at least `top_k` groups, so that many keys reach the lowest of the groups'
  /// highest. Lists all that do, about 22 for 8 of 256, and returns their number. Zeros follow
  /// them.
  __device__ __forceinline__ int list_candidates(const std::uint32_t (&keys)[Each],
                                                 workspace& work) const {
    std::uint32_t highest = 1;
#pragma unroll
    for (const auto key : keys) {
      highest = max(highest, key);
    }
#pragma unroll
    for (int distance = 1; distance <= 2; distance *= 2) {
      const auto other = __shfl_xor_sync(all_lanes, highest, distance);
      highest = 2 * distance * weights_.shape.top_k <= warp_size ? max(highest, other) : highest;
    }
    const std::uint32_t least = __reduce_min_sync(all_lanes, highest);
    int count = 0;
#pragma unroll
    for (int at = 0; at < Each; ++at) {
      const unsigned listed = __ballot_sync(all_lanes, keys[at] >= least);
      const int place = count + __popc(listed & ((1U << lane()) - 1));
      // The others go where nothing is read, which needs no branch.
      work.candidates[keys[at] >= least ? place : most_experts + warp_size + lane()] =
          std::uint64_t{keys[at]} << 32U | ~static_cast<std::uint32_t>(expert_at(at));
      count += __popc(listed);
    }
    work.candidates[count + lane()] = 0;
    __syncwarp();
    return count;
  }

  /// A candidate's place is the number of better ones.
  __device__ __forceinline__ void rank(int count, workspace& work) const {
    constexpr int at_once = 8;
#pragma unroll 1
    for (int index = lane(); index < count; index += warp_size) {
      const std::uint64_t own = work.candidates[index];
      int place = 0;
#pragma unroll 1
      for (int first = 0; first < count; first += at_once) {
#pragma unroll
        for (int other = first; other < first + at_once; ++other) {
          place += work.candidates[other] > own ? 1 : 0;
        }
      }
      if (place < weights_.shape.top_k) {
        work.winners[place] = static_cast<int>(~own);
      }
    }
    __syncwarp();
  }

  const moe_weights& weights_;
  float biases_[Each];
  float logits_[Each];
  float shared_logit_;
  int expert_;
};

using small_picker = expert_picker<8>;
using large_picker = expert_picker<moe_max_experts / warp_size>;

}  // namespace troupe::kernels::cuda
