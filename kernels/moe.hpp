// A mixture of experts with a sigmoid router:
//
//   s = sigmoid(router * x) in float;  the top_k largest of s + bias are picked, lowest index first
//   w = scale * s / (sum of picked s + 1e-20), or scale * s without renormalising
//   out = sum of w * expert(x) + sum of shared experts(x);  expert = down * (silu(gate x) * up x)
#pragma once

#include "troupe/kernels/weight_matrix.hpp"

namespace troupe::kernels {

inline constexpr std::int32_t moe_max_experts = 1024;
inline constexpr std::int32_t moe_max_active_experts = 32;  ///< Picked and shared together.

/// `hidden` and `inner` are multiples of `row_alignment`.
struct moe_shape {
  std::int32_t hidden = 0;
  std::int32_t inner = 0;
  std::int32_t routed = 0;
  std::int32_t shared = 0;
  std::int32_t top_k = 0;
};

/// The shared experts follow the routed ones, as experts that every token picks with weight 1.
/// The rows of `gate_up` and `down` have no padding between them.
struct moe_weights {
  moe_shape shape;
  matrix<const bf16> router;    ///< [routed, hidden]
  const float* bias = nullptr;  ///< [routed]
  weight_matrix gate_up;        ///< [experts * (gate: inner | up: inner), hidden]
  weight_matrix down;           ///< [experts * hidden, inner]
  bool renormalize = true;
  float scale = 1;
};

struct moe_op {
  matrix<bf16> out;       ///< [tokens, hidden]
  matrix<const bf16> in;  ///< [tokens, hidden]. A row of NaN spoils only its own output.
  moe_weights weights;
  std::int32_t* distinct_experts;  ///< Set to the number of routed experts that got a token.
};

}  // namespace troupe::kernels
