// Asynchronous products by a warpgroup: `sums[64, N] (+)= a[64, 16] * b[N, 16]^T`, with N any
// multiple of 8 up to 256. All 128 threads make every call:
//
//   begin_products();  wgmma<N>(sums, ...) ...;  commit_products();  await_products<0>();
//   pin(sums);
//
// Lane l of warp w holds, in `sums[4 * j + i]`, row `16 * w + l / 4 + 8 * (i / 2)` and column
// `8 * j + 2 * (l % 4) + i % 2`: each warp has N / 8 of the fragments of `mma` (warp.cuh).
#pragma once

#include "troupe/kernels/cuda/hopper/panel.cuh"
#include "troupe/kernels/cuda/hopper/wgmma_instructions.cuh"

namespace troupe::kernels::cuda::hopper {

/// An operand in panels. The summed index runs along a row or, if `Transposed`, down the rows.
template <bool Transposed>
struct panel_operand {
  std::uint64_t descriptor;

  /// The same operand, `bytes` further on in shared memory.
  __device__ panel_operand offset(int bytes) const {
    const std::uint32_t low = static_cast<std::uint32_t>(descriptor) + bytes / 16;
    return {(descriptor & 0xffffffff00000000ULL) | low};
  }

  /// Summed indices `16 * index` onward. Unless `Transposed`, a panel has four such steps.
  __device__ panel_operand step(int index) const {
    return offset(index * 16 * (Transposed ? panel_row_bytes : 2));
  }
};

namespace detail {

__device__ inline std::uint64_t describe(const void* start, int leading_bytes) {
  constexpr std::uint64_t swizzle_128_bytes = 1ULL << 62U;
  constexpr std::uint64_t eight_rows = std::uint64_t{8 * panel_row_bytes / 16} << 32U;
  const std::uint32_t low = (shared_address(start) & 0x3ffffU) / 16 | (leading_bytes / 16) << 16U;
  return swizzle_128_bytes | eight_rows | low;
}

}  // namespace detail

/// A panel of [M or N, 64 summed], such as weights, queries and keys.
__device__ inline panel_operand<false> operand(const void* start) {
  return {detail::describe(start, 16)};
}

/// Panels of [summed, 64 of M or N], `panel_bytes` apart, such as attention's values.
__device__ inline panel_operand<true> transposed_operand(const void* start, int panel_bytes) {
  return {detail::describe(start, panel_bytes)};
}

/// Uses the first N / 2 of `sums`, and overwrites them unless `add`.
template <int N, int Size, bool TransposeA, bool TransposeB>
__device__ __forceinline__ void wgmma(float (&sums)[Size], panel_operand<TransposeA> a,
                                      panel_operand<TransposeB> b, bool add = true) {
  static_assert(N / 2 <= Size);
  detail::instruction<N>::template run<TransposeA, TransposeB>(sums, a.descriptor, b.descriptor,
                                                               add);
}

/// With each warp's 16 rows of `a` in registers, as for `mma`. Leave them alone until it has ended.
template <int N, int Size, bool TransposeB>
__device__ __forceinline__ void wgmma(float (&sums)[Size], const std::uint32_t (&a)[4],
                                      panel_operand<TransposeB> b, bool add = true) {
  static_assert(N / 2 <= Size);
  detail::instruction<N>::template run<TransposeB>(sums, a, b.descriptor, add);
}

/// The same for FP8 operands, of which a step holds 32 summed indices.
template <int N, int Size>
__device__ __forceinline__ void wgmma_fp8(float (&sums)[Size], panel_operand<false> a,
                                          panel_operand<false> b, bool add) {
  static_assert(N / 2 <= Size);
  detail::instruction<N>::run_fp8(sums, a.descriptor, b.descriptor, add);
}

/// For a lambda with products in it: one that is called as a function runs them one at a time.
#define TROUPE_INLINED __attribute__((always_inline))

/// Calls `use` with the least N, as a `std::integral_constant`, that is at least `width`.
template <int Least, int Most, class Use>
__device__ __forceinline__ void with_least_width(int width, const Use& use) {
  constexpr int middle = (Least + Most) / 16 * 8;
  if constexpr (Least == Most) {
    use(std::integral_constant<int, Least>{});
  } else if (width <= middle) {
    with_least_width<Least, middle>(width, use);
  } else {
    with_least_width<middle + 8, Most>(width, use);
  }
}

/// Orders earlier accesses to the registers of the products that follow.
__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `Pending` committed groups are still under way.
template <int Pending>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler, which takes a product to end at once, from moving arithmetic on `sums` past
/// this point. Needed after `await_products`, and before `begin_products` if `sums` were changed.
template <int Size>
__device__ __forceinline__ void pin(float (&sums)[Size]) {
#pragma unroll
  for (int at = 0; at < Size; ++at) {  // nvcc does not always unroll a loop over a range.
    asm volatile("" : "+f"(sums[at])::"memory");
  }
}

/// Makes the compiler finish two register operands before `begin_products`.
__device__ __forceinline__ void pin(std::uint32_t (&operands)[2][4]) {
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    asm volatile("" : "+r"(operands[at / 4][at % 4])::"memory");
  }
}

}  // namespace troupe::kernels::cuda::hopper
