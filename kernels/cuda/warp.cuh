// Warp-level building blocks of sm_80 and later: packing, reductions, asynchronous copies and MMA.
#pragma once

#include <cuda_bf16.h>

#include "troupe/kernels/activation.hpp"

namespace troupe::kernels::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffffU;
inline constexpr float log2_e = 1.44269504F;

__device__ inline float widen(bf16 value) {
  return __uint_as_float(std::uint32_t{value.bits} << 16U);
}

__device__ inline bf16 narrow(float value) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
}

__device__ inline void store_as(float& to, float value) {
  to = value;
}

__device__ inline void store_as(bf16& to, float value) {
  to = narrow(value);
}

/// Two bf16 in one register; `low` is the one at the lower address.
__device__ inline std::uint32_t pack(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float2 unpack(std::uint32_t pair) {
  return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xffff0000U)};
}

__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ inline float fast_log2(float x) {
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(x));
  return logarithm;
}

/// To within 2^-11 of its value.
__device__ inline float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + fast_exp2(-log2_e * x));
}

__device__ inline float silu(float x) {
  return x * sigmoid(x);
}

/// `gate` means nothing if the activation is ungated.
__device__ inline float activated(const activation& form, float gate, float up) {
  return form.gated ? silu(form.gate(gate)) * form.up(up) : form.up(up);
}

/// Over each aligned group of `Width` lanes, all of which get the result.
template <int Width = warp_size>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = Width / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(all_lanes, value, distance);
  }
  return value;
}

template <int Width = warp_size>
__device__ inline float warp_max(float value) {
#pragma unroll
  for (int distance = Width / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts a copy of 16 bytes into shared memory. If not `valid`, reads nothing and writes zeros.
__device__ inline void copy_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// `copy_async` for what many blocks read. It goes through the L1 cache, since a few lines that all
/// of them want would otherwise crowd a few slices of the L2 cache.
__device__ inline void copy_common_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// `copy_async` for weights that are read once in a step, and so should displace nothing else from
/// the L2 cache.
__device__ inline void copy_weights_async(void* to, const void* from, bool valid = true) {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
      "l"(from), "r"(valid ? 16 : 0), "l"(policy)
      : "memory");
}

/// `copy_async` of `bytes` from `from + index * stride`, if `wanted`. Written as one piece because
/// the compiler would otherwise redo the address arithmetic under each condition, at three times
/// the cost.
__device__ inline void gather_async(std::uint32_t to, const void* from, std::uint32_t index,
                                    std::uint32_t stride, int bytes, bool wanted) {
  asm volatile(
      "{\n.reg .pred wanted;\n.reg .u64 source;\n"
      "setp.ne.b32 wanted, %5, 0;\n"
      "mad.wide.u32 source, %2, %3, %1;\n"
      "@wanted cp.async.cg.shared.global [%0], [source], 16, %4;\n}" ::"r"(to),
      "l"(from), "r"(index), "r"(stride), "r"(bytes), "r"(static_cast<int>(wanted))
      : "memory");
}

__device__ inline void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most `Pending` of this thread's committed groups are still under way.
template <int Pending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Loads four 8x8 tiles. Lane l gives row l % 8 of tile l / 8, and gets from each tile the pair at
/// row l / 4, columns 2 * (l % 4) onward.
__device__ inline void load_tiles(std::uint32_t (&tiles)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline void load_tiles_transposed(std::uint32_t (&tiles)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(shared_address(row))
               : "memory");
}

/// Columns `8 * index` onward, as `mma` takes them.
template <int Size>
__device__ __forceinline__ auto& fragment(float (&fragments)[Size], int index) {
  return reinterpret_cast<float(&)[4]>(fragments[4 * index]);
}

/// `sums[16, 8] += a[16, 16] * b[16, 8]`, in the fragments of PTX's m16n8k16.
__device__ inline void mma(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b_low,
                           std::uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

}  // namespace troupe::kernels::cuda
