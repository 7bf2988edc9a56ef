// The portable product of up to 128 tokens and 128 rows of weights, each gathered from anywhere.
#pragma once

#include "troupe/kernels/cuda/moe/stages.hpp"
#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {

/// The work of one block. The weights come as two halves of 64 rows, and a thread gets the same
/// columns of both, which puts an expert's gate and up values side by side.
class tile_product {
public:
  static constexpr int threads = 256;
  static constexpr int height = moe_tile_height;
  static constexpr int half_width = 64;
  static constexpr int step_columns = 64;
  static constexpr int stages = 3;
  static constexpr int shared_bytes = stages * 2 * height * step_columns * sizeof(bf16);

  /// `token_row(i)` gives the start of each of `tokens` rows. `weight_row(half, i)` does likewise,
  /// or gives null for a row that does not exist, whose sums are garbage.
  template <class TokenRow, class WeightRow>
  __device__ tile_product(int tokens, TokenRow token_row, WeightRow weight_row) : tokens_(tokens) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int row = copied_row(pass);
      sources_[0][pass] = row < tokens ? token_row(row) : nullptr;
      sources_[1][pass] = weight_row(row / half_width, row % half_width);
    }
  }

  /// Sums over the columns from `first` to `end`, both multiples of 8.
  __device__ void multiply(int first, int end) {
#pragma unroll
    for (int stage = 0; stage < stages - 1; ++stage) {
      start_copies(stage, first + stage * step_columns, end);
    }
    for (int column = first, stage = 0; column < end; column += step_columns) {
      await_copies<stages - 2>();
      __syncthreads();
      start_copies(stage == 0 ? stages - 1 : stage - 1, column + (stages - 1) * step_columns, end);
      multiply_stage(stage);
      stage = stage == stages - 1 ? 0 : stage + 1;
    }
  }

  /// Calls `use(token, column, low, high)` with the sums of two adjacent columns of each half.
  template <class Use>
  __device__ void for_each_pair(Use use) const {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int lower = part / 2;
        const int right = part % 2;
        const int token = first_token(group) + 8 * lower + lane() / 4;
        const float* low = &sums_[group][0][right][2 * lower];
        const float* high = &sums_[group][1][right][2 * lower];
        if (token < tokens_) {
          use(token, first_column() + 8 * right + 2 * (lane() % 4), float2{low[0], low[1]},
              float2{high[0], high[1]});
        }
      }
    }
  }

private:
  static constexpr int row_chunks = step_columns / row_alignment;
  static constexpr int passes = height * row_chunks / threads;
  static constexpr int groups = 4;  ///< Of 16 tokens, for each warp.

  __device__ static int thread() {
    return static_cast<int>(threadIdx.x);
  }
  __device__ static int lane() {
    return thread() % warp_size;
  }
  __device__ static int copied_row(int pass) {
    return (pass * threads + thread()) / row_chunks;
  }
  /// Two sets of four warps take turns, so that a short tile keeps both busy.
  __device__ static int first_token(int group) {
    return 16 * (2 * group + thread() / 128);
  }
  __device__ static int first_column() {
    return 16 * (thread() / warp_size % 4);
  }

  /// `side` 0 is the tokens and 1 the weights. Swizzled against bank conflicts.
  __device__ static uint4* chunk_at(int stage, int side, int row, int chunk) {
    extern __shared__ uint4 tile_chunks[];
    return &tile_chunks[((2 * stage + side) * height + row) * row_chunks + (chunk ^ (row & 7))];
  }

  __device__ void start_copies(int stage, int first, int end) const {
    const int chunk = thread() % row_chunks;
    const int column = first + chunk * row_alignment;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        if (first < end && sources_[side][pass] != nullptr) {
          copy_async(chunk_at(stage, side, copied_row(pass), chunk),
                     sources_[side][pass] + (column < end ? column : 0), column < end);
        }
      }
    }
    commit_copies();
  }

  __device__ void multiply_stage(int stage) {
#pragma unroll
    for (int chunk = 0; chunk < row_chunks; chunk += 2) {
      std::uint32_t weights[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = half * half_width + first_column() + 8 * (lane() / 16) + lane() % 8;
        load_tiles(weights[half], chunk_at(stage, 1, row, chunk + lane() / 8 % 2));
      }
#pragma unroll
      for (int group = 0; group < groups; ++group) {
        if (first_token(group) < tokens_) {
          std::uint32_t inputs[4];
          load_tiles(inputs,
                     chunk_at(stage, 0, first_token(group) + lane() % 16, chunk + lane() / 16));
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            mma(sums_[group][half][0], inputs, weights[half][0], weights[half][1]);
            mma(sums_[group][half][1], inputs, weights[half][2], weights[half][3]);
          }
        }
      }
    }
  }

  int tokens_;
  const bf16* sources_[2][passes];
  float sums_[groups][2][2][4] = {};
};

}  // namespace troupe::kernels::cuda
