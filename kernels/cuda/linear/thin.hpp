// Products with few rows of bf16 weights, such as a router's, whose time is all latency.
#pragma once

#include "troupe/kernels/cuda/context.hpp"

namespace troupe::kernels::cuda {

/// Up to here, starting early counts for more than cuBLASLt's rate.
inline constexpr std::int32_t most_thin_tokens = 256;

void multiply_thin(const context& on, const linear_op<float>& op);
void multiply_thin(const context& on, const linear_op<bf16>& op);

}  // namespace troupe::kernels::cuda
