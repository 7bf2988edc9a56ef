// KDA's gates: the low-rank products that give their logits, and the decay. Kernels take the
// `delta_rule` as a template argument, and leave out those products if it is gated.
#pragma once

#include "troupe/kernels/cuda/warp.cuh"
#include "troupe/kernels/kda.hpp"

namespace troupe::kernels::cuda::kda {

/// A warp projects this many of a head's channels at a time.
inline constexpr int band_size = 32;
inline constexpr int bands = kda_head_size / band_size;

/// One head of an up projection, in shared memory, as each lane's A fragments. Channels and ranks
/// are dealt out so that a lane's operands, and its results, lie next to each other in memory.
struct up_projection {
  uint4 fragments[bands][2][8][warp_size];  ///< [band][16 channels][16 ranks][lane]

  /// One warp's work.
  __device__ void load_band(matrix<const bf16> weights, int head, int band) {
    const int lane = threadIdx.x % warp_size;
    uint4 rows[4][4];
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const bf16* row =
          weights.row(head * kda_head_size + band * band_size + lane / 4 * 4 + at / 4);
      rows[at / 4][at % 4] = __ldg(reinterpret_cast<const uint4*>(row) + lane % 4 + at % 4 * 4);
    }
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const uint4 upper = rows[at / 4 * 2][at % 4], lower = rows[at / 4 * 2 + 1][at % 4];
      fragments[band][at / 4][at % 4 * 2][lane] = {upper.x, lower.x, upper.y, lower.y};
      fragments[band][at / 4][at % 4 * 2 + 1][lane] = {upper.z, lower.z, upper.w, lower.w};
    }
  }
};

/// The low-rank inputs of 8 or 16 tokens, in one warp's registers.
template <int Tokens>
class low_rank_rows {
public:
  static constexpr int seat_tokens = Tokens / 4;

  /// Rows from `tokens` on repeat the last one.
  __device__ low_rank_rows(matrix<const bf16> low, int first_token, int tokens) {
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int eight = 0; eight < Tokens / 8; ++eight) {
      const int token = lane / 8 * seat_tokens + eight * 2 + lane / 4 % 2;
      const auto* row =
          reinterpret_cast<const uint4*>(low.row(first_token + min(token, tokens - 1)));
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        ranks_[eight][at] = row[lane % 4 + at * 4];
      }
    }
  }

  /// `logits[c][t]` is for the band's channel `lane / 4 * 4 + c` and token `lane % 4 * seat_tokens
  /// + t`.
  __device__ void project(float (&logits)[4][seat_tokens], const up_projection& up,
                          int band) const {
    float sums[2][Tokens / 8][4] = {};
#pragma unroll
    for (int at = 0; at < 16; ++at) {
      const int tile = at % 2, step = at / 2;
      const uint4 weights = up.fragments[band][tile][step][threadIdx.x % warp_size];
#pragma unroll
      for (int eight = 0; eight < Tokens / 8; ++eight) {
        const uint4 ranks = ranks_[eight][step / 2];
        mma(sums[tile][eight], {weights.x, weights.y, weights.z, weights.w},
            step % 2 == 0 ? ranks.x : ranks.z, step % 2 == 0 ? ranks.y : ranks.w);
      }
    }
#pragma unroll
    for (int at = 0; at < Tokens; ++at) {
      const int channel = at % 4, token = at / 4;
      logits[channel][token] = sums[channel / 2][token / 2][channel % 2 * 2 + token % 2];
    }
  }

private:
  uint4 ranks_[Tokens / 8][4];
};

/// Stands in for the above under the gated rule.
struct no_rows {
  __device__ no_rows(matrix<const bf16> /*low*/, int /*first_token*/, int /*tokens*/) {}
};

template <delta_rule Rule, int Tokens>
using gate_rows = std::conditional_t<Rule == delta_rule::kimi, low_rank_rows<Tokens>, no_rows>;

/// `kda_weights::qkv_column`, without its divisions where heads share nothing.
template <delta_rule Rule>
__device__ int qkv_column(const kda_weights& weights, int part, int head) {
  return Rule == delta_rule::kimi ? weights.history_column(part, head)
                                  : weights.qkv_column(part, head);
}

/// exp(-rate * softplus(x)), given `x * log2_e`. The rate reaches hundreds, so softplus's small
/// tail comes from a series: the hardware's logarithm is coarse near 1.
__device__ inline float decay_factor(float scaled_logit, float rate) {
  const float tail = fast_exp2(-fabsf(scaled_logit));
  const float series = tail * (log2_e + tail * (tail * (log2_e / 3) - log2_e / 2));
  const float logarithm = fast_log2(1 + tail);
  return fast_exp2(-rate * (fmaxf(scaled_logit, 0) + (tail < 1.0F / 32 ? series : logarithm)));
}

/// The gated rule's decay of a whole head, given the token's `decay_low`.
__device__ inline float head_decay(bf16 logit, float dt_bias, float rate) {
  return decay_factor((widen(logit) + dt_bias) * log2_e, rate);
}

/// The gated rule's output gates of four channels, given their `gate_low`.
__device__ inline float4 silu_gates(uint2 logits) {
  const float2 low = unpack(logits.x), high = unpack(logits.y);
  return {silu(low.x), silu(low.y), silu(high.x), silu(high.y)};
}

}  // namespace troupe::kernels::cuda::kda
