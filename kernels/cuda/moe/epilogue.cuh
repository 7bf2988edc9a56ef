// The biases and activations of experts.
#pragma once

#include "troupe/kernels/cuda/warp.cuh"
#include "troupe/kernels/moe.hpp"

namespace troupe::kernels::cuda {

/// `bias` may be null, for zeros.
__device__ inline float bias_at(const float* bias, std::int64_t row) {
  return bias == nullptr ? 0 : bias[row];
}

/// Of one channel of an expert, from its first product's sums.
__device__ inline float activation_of(const moe_weights& weights, std::int64_t expert, int channel,
                                      float gate, float up) {
  const int halves = weights.activation.halves();
  const auto bias = [&](int half) {
    return bias_at(weights.gate_up_bias, (halves * expert + half) * weights.shape.inner + channel);
  };
  return activated(weights.activation, gate + bias(0), up + bias(halves - 1));
}

/// Readies the sums of a product whose left operand is the weights, so that its usual store is
/// right: `silu(low) * high` if `form` is gated, and otherwise both as they are. `form` is null in
/// an expert's second product. `bias(half, lower)` is that of a half's upper or lower row in this
/// lane.
template <int Size, class Bias>
__device__ __forceinline__ void adjust_sums(float (&low)[Size], float (&high)[Size],
                                            const activation* form, Bias bias) {
  const float biases[2][2] = {{bias(0, 0), bias(0, 1)}, {bias(1, 0), bias(1, 1)}};
#pragma unroll
  for (int at = 0; at < Size; ++at) {
    low[at] += biases[0][at / 2 % 2];
    high[at] += biases[1][at / 2 % 2];
  }
  if (form == nullptr) {
    return;
  }
  if (const activation own = *form; own.gated) {
#pragma unroll
    for (int at = 0; at < Size; ++at) {
      low[at] = own.gate(low[at]);
      high[at] = own.up(high[at]);
    }
  } else {
#pragma unroll
    for (int at = 0; at < Size; ++at) {
      low[at] = own.up(low[at]);
      high[at] = own.up(high[at]);
    }
  }
}

}  // namespace troupe::kernels::cuda
