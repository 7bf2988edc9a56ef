// Copies by the tensor memory accelerator. One thread starts each. Coordinates are in elements, in
// the order of `make_tensor_map`: the column, then the other axes.
#pragma once

#include "troupe/kernels/cuda/hopper/barrier.cuh"
#include "troupe/kernels/cuda/hopper/panel.cuh"
#include "troupe/kernels/cuda/hopper/tensor_map.hpp"

namespace troupe::kernels::cuda::hopper {

/// Hides the latency of a map's first use. Allowed before `await_inputs()`.
__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Lets this thread's later copies see what a kernel that is still running has handed over.
__device__ inline void fence_global_for_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

/// Loads a box into the panel `to`. Its bytes count toward `landed`.
__device__ inline void load_box(void* to, const CUtensorMap& map, mbarrier& landed, int column,
                                int row) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(landed.address()), "r"(column), "r"(row)
      : "memory");
}

__device__ inline void load_box(void* to, const CUtensorMap& map, mbarrier& landed, int column,
                                int row, int plane) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(landed.address()), "r"(column), "r"(row), "r"(plane)
      : "memory");
}

/// How long the L2 cache should keep what a copy reads.
struct cache_policy {
  std::uint64_t bits;

  /// What is read only once should displace nothing else.
  __device__ explicit cache_policy(bool is_read_once) {
    if (is_read_once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
    }
  }
};

__device__ inline void load_box(void* to, const CUtensorMap& map, mbarrier& landed, int column,
                                int row, int plane, cache_policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(landed.address()), "r"(column), "r"(row), "r"(plane), "l"(policy.bits)
      : "memory");
}

/// Loads contiguous bytes, unswizzled. Both addresses and `bytes` are multiples of 16.
__device__ inline void load_bytes(void* to, const void* from, int bytes, mbarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address())
      : "memory");
}

}  // namespace troupe::kernels::cuda::hopper
