// The online softmax on the fragments that both mma and wgmma produce.
//
// A warp has 16 queries, and each quad of lanes two of them, its halves. In a flat array of
// fragments, element `4 * j + 2 * half + e` of lane l belongs to query `l / 4 + 8 * half` and
// column `8 * j + 2 * (l % 4) + e`. Exponents and logarithms are to base 2.
#pragma once

#include <limits>

#include "troupe/kernels/cuda/warp.cuh"
#include "troupe/kernels/mla.hpp"

namespace troupe::kernels::cuda {

inline constexpr int quad_size = 4;
inline constexpr float score_to_exponent = mla_score_scale * log2_e;
inline constexpr float hidden_score = -std::numeric_limits<float>::infinity();
/// Finite, so that the difference of two tops is never NaN.
inline constexpr float lowest_top = std::numeric_limits<float>::lowest();

__device__ inline int lane_in_quad() {
  return threadIdx.x % quad_size;
}

__device__ inline int quad_in_warp() {
  return threadIdx.x % warp_size / quad_size;
}

/// `sums += weights * values`, for the values in shared memory from column `First` of `rows` on.
template <int First, int Size, int Keys, int Pitch>
__device__ __forceinline__ void add_weighted_rows(float (&sums)[Size],
                                                  const std::uint32_t (&weights)[Keys / 16][4],
                                                  const bf16 (&rows)[Keys][Pitch]) {
  const int lane = threadIdx.x % warp_size;
#pragma unroll
  for (int step = 0; step < Keys / 16; ++step) {
#pragma unroll
    for (int column = 0; column < 2 * Size; column += 16) {
      std::uint32_t tiles[4];
      load_tiles_transposed(tiles, &rows[16 * step + lane % 16][First + column + lane / 16 * 8]);
      mma(fragment(sums, column / 8), weights[step], tiles[0], tiles[1]);
      mma(fragment(sums, column / 8 + 1), weights[step], tiles[2], tiles[3]);
    }
  }
}

/// Leaves each half only its columns from `firsts[half]` up to `ends[half]`.
template <int Size>
__device__ __forceinline__ void hide_outside(float (&scores)[Size], const int (&firsts)[2],
                                             const int (&ends)[2]) {
  const int own = 2 * lane_in_quad();
#pragma unroll
  for (int at = 0; at < Size; ++at) {
    const int column = at / 4 * 8 + at % 2, half = at / 2 % 2;
    const bool visible = column >= firsts[half] - own && column < ends[half] - own;
    scores[at] = visible ? scores[at] : hidden_score;
  }
}

template <int Size>
__device__ __forceinline__ void hide_outside(float (&scores)[Size], int first,
                                             const int (&ends)[2]) {
  hide_outside(scores, {first, first}, ends);
}

struct running_softmax {
  float tops[2] = {lowest_top, lowest_top};
  float totals[2] = {};  ///< This lane's share of the sum of weights.
  /// What the last `weigh` did to the weights before it, and the caller must do to their sums.
  float decays[2] = {};

  /// Before any other key, gives each half one with this scaled score and a value of 0.
  __device__ void start_with_sinks(float upper, float lower) {
    tops[0] = log2_e * upper;
    tops[1] = log2_e * lower;
    totals[0] = totals[1] = lane_in_quad() == 0 ? 1 : 0;
  }

  /// Turns scores into weights, relative to the highest score so far.
  template <int Size>
  __device__ __forceinline__ void weigh(float (&scores)[Size],
                                        float to_exponent = score_to_exponent) {
    float highest[2] = {hidden_score, hidden_score};
#pragma unroll
    for (int at = 0; at < Size; ++at) {
      highest[at / 2 % 2] = fmaxf(highest[at / 2 % 2], scores[at]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(tops[half], warp_max<quad_size>(highest[half]) * to_exponent);
      decays[half] = fast_exp2(tops[half] - top);
      tops[half] = top;
      totals[half] *= decays[half];
    }
#pragma unroll
    for (int at = 0; at < Size; ++at) {
      scores[at] = fast_exp2(fmaf(scores[at], to_exponent, -tops[at / 2 % 2]));
      totals[at / 2 % 2] += scores[at];
    }
  }

  template <int Size>
  __device__ __forceinline__ void decay(float (&sums)[Size]) const {
#pragma unroll
    for (int at = 0; at < Size; ++at) {
      sums[at] *= decays[at / 2 % 2];
    }
  }

  /// The same, but skipped where none of the warp's tops rose, as is usual far into a context.
  template <int Size>
  __device__ __forceinline__ void decay_if_needed(float (&sums)[Size]) const {
    if (__any_sync(all_lanes, decays[0] != 1 || decays[1] != 1)) {
      decay(sums);
    }
  }

  /// All lanes call this.
  __device__ float total(int half) const {
    return warp_sum<quad_size>(totals[half]);
  }
};

/// Zero for a query that has seen no key.
__device__ inline float inverse_total(float total) {
  return total == 0 ? 0 : __fdividef(1, total);
}

/// Makes weights the left operand of the product with the values, 16 keys to a step.
template <int Steps>
__device__ __forceinline__ void pack_weights(std::uint32_t (&packed)[Steps][4],
                                             const float (&weights)[8 * Steps]) {
#pragma unroll
  for (int at = 0; at < 4 * Steps; ++at) {
    packed[at / 4][at % 4] = pack(weights[2 * at], weights[2 * at + 1]);
  }
}

/// Afterwards word i of a quad's lane l is what word l of its lane i was.
__device__ __forceinline__ void transpose_quad(std::uint32_t (&words)[quad_size]) {
#pragma unroll
  for (int distance = 1; distance < quad_size; distance *= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int low = 0; low < quad_size; ++low) {
      if ((low & distance) == 0) {
        const int high = low + distance;
        const auto taken = __shfl_xor_sync(all_lanes, upper ? words[low] : words[high], distance);
        words[low] = upper ? taken : words[low];
        words[high] = upper ? words[high] : taken;
      }
    }
  }
}

/// Stores one half times `factor`, 16 bytes to a lane, where `wanted`. All lanes call this.
template <int Size>
__device__ __forceinline__ void store_half(bf16* row, const float (&sums)[Size], int half,
                                           float factor, bool wanted) {
#pragma unroll
  for (int group = 0; group < Size / 16; ++group) {
    std::uint32_t words[quad_size];
#pragma unroll
    for (int word = 0; word < quad_size; ++word) {
      const int at = 16 * group + 4 * word + 2 * half;
      words[word] = pack(sums[at] * factor, sums[at + 1] * factor);
    }
    transpose_quad(words);
    if (wanted) {
      reinterpret_cast<uint4*>(row)[quad_size * group + lane_in_quad()] = {words[0], words[1],
                                                                           words[2], words[3]};
    }
  }
}

}  // namespace troupe::kernels::cuda
