// The layout of shared memory on which TMA and wgmma agree.
//
// A panel is any number of rows of 64 bf16 (128 bytes), starting at a multiple of 1,024 bytes, with
// the 16-byte chunk c of row r stored at position c ^ (r % 8). A wider matrix is several panels.
#pragma once

#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda::hopper {

inline constexpr int panel_columns = 64;
inline constexpr int panel_row_bytes = 128;
inline constexpr int panel_alignment = 1024;

template <int Rows>
struct alignas(panel_alignment) panel {
  uint4 chunks[Rows][8];

  /// Columns `8 * chunk` onward of `row`.
  __device__ uint4* at(int row, int chunk) { return &chunks[row][chunk ^ (row & 7)]; }
  /// The panel that starts at `row`, a multiple of 8.
  __device__ const void* from_row(int row) const { return chunks[row]; }
};

/// The block's dynamic shared memory, in a kernel that has no static shared memory.
template <class Storage>
__device__ inline Storage& shared_storage() {
  extern __shared__ __align__(panel_alignment) std::byte aligned_shared_bytes[];
  return *reinterpret_cast<Storage*>(aligned_shared_bytes);
}

/// The inverse of `load_tiles`, with each tile transposed: lane l gives the address of row l % 8 of
/// tile l / 8.
__device__ inline void store_tiles_transposed(void* row, const std::uint32_t (&tiles)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3])
               : "memory");
}

}  // namespace troupe::kernels::cuda::hopper
