// The product of a batch of decoding tokens on Hopper, with weights in bf16, FP8 or INT4.
#pragma once

#include <optional>

#include "troupe/kernels/cuda/context.hpp"

namespace troupe::kernels::cuda {

/// If set, the weight has the rows of gate and then of up, and the product gives their activation.
using fused_activation = std::optional<activation>;

/// Whether rows of `out` can be written in chunks of 16 bytes.
inline bool is_in_chunks(matrix<bf16> out) {
  return reinterpret_cast<std::uintptr_t>(out.data) % 16 == 0 && out.stride % row_alignment == 0 &&
         out.columns % row_alignment == 0;
}

namespace hopper {

/// In one tile. Each further tile reads the weights again.
inline constexpr std::int32_t most_clustered_tokens = 64;

/// `op.out` is in chunks. It is a gate (launch.cuh).
void multiply_in_clusters(const context& on, const linear_op<bf16>& op,
                          const fused_activation& then);

}  // namespace hopper
}  // namespace troupe::kernels::cuda
