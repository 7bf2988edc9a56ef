// The product of a few tokens with weights of any format, whose time is that of reading the
// weights.
#pragma once

#include "troupe/kernels/cuda/linear/clusters.hpp"

namespace troupe::kernels::cuda {

inline constexpr std::int32_t most_streamed_tokens = 8;

/// With an activation and quantised weights, the outputs are whole tiles.
void stream_product(const context& on, const linear_op<bf16>& op, const fused_activation& then);
void stream_product(const context& on, const linear_op<float>& op);

/// Two products of the same inputs in one launch. `thin` has a few rows of bf16 weights.
void stream_products(const context& on, const linear_op<bf16>& op, const linear_op<bf16>& thin);

}  // namespace troupe::kernels::cuda
