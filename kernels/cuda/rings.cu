#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/rings.hpp"

namespace troupe::kernels::cuda {
namespace {

constexpr int threads = 128;

/// Blocks are [parts of a ring, sequences]. A thread has 16 bytes of one of the ring's rows.
__global__ void __launch_bounds__(threads)
    keep_ring_rows(const state_rings rings, matrix<const bf16> rows, const prefill_tables tables) {
  allow_next_kernel();
  await_inputs();
  const int first = static_cast<int>(blockIdx.x * threads + threadIdx.x) * row_alignment;
  const int slot = first / rings.columns, column = first % rings.columns;
  if (slot < rings.length) {
    const state_sequence sequence = tables.sequences.device[blockIdx.y];
    keep_ring_row({rings, rows, tables, sequence}, sequence, tables.chunks.device, slot,
                  [&](bf16* to, const bf16* from) {
                    *reinterpret_cast<uint4*>(to + column) =
                        *reinterpret_cast<const uint4*>(from + column);
                  });
  }
}

/// Blocks are [parts of a row, chains]. A thread takes 16 bytes of each accepted row, in order.
__global__ void __launch_bounds__(threads)
    keep_chain_rows(const state_rings rings, matrix<const bf16> rows, const chain_tables tables) {
  allow_next_kernel();
  await_inputs();
  const int column = static_cast<int>(blockIdx.x * threads + threadIdx.x) * row_alignment;
  const token_chain chain = tables.chains.device[blockIdx.y];
  const int end = column < rings.columns ? chain.first_token + tables.tokens_of(chain) : 0;
  for (int row = chain.first_token; row < end; ++row) {
    *reinterpret_cast<uint4*>(rings.row(chain.state, tables.positions[row]) + column) =
        *reinterpret_cast<const uint4*>(rows.row(row) + column);
  }
}

}  // namespace

void keep_rows(const context& on, const state_rings& rings, matrix<const bf16> rows,
               const chain_tables& tables) {
  const int parts = ceil_div(rings.columns, threads * row_alignment);
  launch(on, keep_chain_rows, {dim3(parts, tables.chains.size()), threads}, rings, rows, tables);
}

void keep_rows(const context& on, const state_rings& rings, matrix<const bf16> rows,
               const prefill_tables& tables) {
  const int parts = ceil_div(rings.length * rings.columns, threads * row_alignment);
  launch(on, keep_ring_rows, {dim3(parts, tables.sequences.size()), threads}, rings, rows, tables);
}

}  // namespace troupe::kernels::cuda
