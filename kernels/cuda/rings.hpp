#pragma once

#include "troupe/kernels/cuda/context.hpp"

namespace troupe::kernels::cuda {

/// Files a prefill's rows in the rings of their states and checkpoints.
void keep_rows(const context& on, const state_rings& rings, matrix<const bf16> rows,
               const prefill_tables& tables);
/// The rows that a fold accepts.
void keep_rows(const context& on, const state_rings& rings, matrix<const bf16> rows,
               const chain_tables& tables);

}  // namespace troupe::kernels::cuda
