// One warp's share of the recurrence: 16 value columns of one state, kept in registers.
//
// Everything is transposed, with the value columns as rows, so that each product's result is laid
// out as the next one's left operand. MMA rows r and r + 8 are the warp's columns 2r and 2r + 1,
// which a lane thus loads and stores together.
#pragma once

#include "troupe/kernels/cuda/kda/tiles.cuh"

namespace troupe::kernels::cuda::kda {

inline constexpr int warp_columns = 16;

using left_operand = std::uint32_t[4];  ///< [16 columns, 16]
using sixteen_sums = float[2][4];       ///< [16 columns, 16 tokens or keys]

__device__ inline void round_to(left_operand& to, const sixteen_sums& from) {
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    to[at] = pack(from[at / 2][at % 2 * 2], from[at / 2][at % 2 * 2 + 1]);
  }
}

__device__ inline void multiply(sixteen_sums& sums, const left_operand& left, uint4 right) {
  mma(sums[0], left, right.x, right.y);
  mma(sums[1], left, right.z, right.w);
}

/// A lane's four of 16 factors that are in `fragment_order`.
__device__ inline float4 lane_factors(const float* factors) {
  return reinterpret_cast<const float4*>(factors)[threadIdx.x % 4];
}

__device__ inline void scale(sixteen_sums& sums, float4 factors) {
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    sums[0][at] *= at % 2 == 0 ? factors.x : factors.y;
    sums[1][at] *= at % 2 == 0 ? factors.z : factors.w;
  }
}

class state_columns {
public:
  /// Loads the columns from `first_column` on.
  __device__ state_columns(const state_slots& slots, physical_state state, int head,
                           int first_column) {
    const unsigned lane = threadIdx.x % warp_size;
    lane_offset_ = head * kda_matrix_size + channel_at(lane % 4 * 2) * kda_head_size +
                   first_column + lane / 4 * 2;
    const float* first = slots.matrices(state) + lane_offset_;
#pragma unroll
    for (int at = 0; at < 32; ++at) {
      const float2 pair = *reinterpret_cast<const float2*>(first + row_offset(at));
      sums[at / 4][at / 2 % 2][at % 2] = pair.x;
      sums[at / 4][at / 2 % 2][at % 2 + 2] = pair.y;
    }
  }

  __device__ void store(const state_slots& slots, physical_state state) const {
    float* first = slots.matrices(state) + lane_offset_;
#pragma unroll
    for (int at = 0; at < 32; ++at) {
      const auto& four = sums[at / 4][at / 2 % 2];
      *reinterpret_cast<float2*>(first + row_offset(at)) = {four[at % 2], four[at % 2 + 2]};
    }
  }

  __device__ void decay(const key_record& key) {
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      scale(sums[step], lane_factors(key.decay + 16 * step));
    }
  }

  sixteen_sums sums[8];  ///< By position of the key.

private:
  /// Of a lane's `at`th row. `channel_at` only moves bits, so the lane's part can be added apart.
  __device__ static constexpr int row_offset(int at) {
    return channel_at(at / 2 * 8 + at % 2) * kda_head_size;
  }

  int lane_offset_;
};

/// The small steps of one tile, around the three products with the state. Making it loads from
/// shared memory all that they need.
class tile_steps {
public:
  /// `first_column` counts from the start of `values`.
  __device__ tile_steps(const key_record& key, const channel_major<slice_columns>& values,
                        unsigned first_column)
      : place(key.place),
        solve_(key.solve[lane()]),
        scores_(key.scores[lane()]),
        output_scale_(lane_factors(key.output_scale)) {
    left_operand pairs;
    load_tiles(pairs,
               &values[lane() / 16][position_of(first_column + lane() % 8 * 2 + lane() / 8 % 2)]);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      values_[at / 2][at % 2 * 2] = unpack(pairs[at]).x;
      values_[at / 2][at % 2 * 2 + 1] = unpack(pairs[at]).y;
    }
    scale(values_, lane_factors(key.value_scale));
  }

  /// u, from keys * S.
  __device__ void solve(left_operand& updates, const sixteen_sums& predicted) const {
    sixteen_sums errors, solved = {};
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      errors[at / 4][at % 4] = values_[at / 4][at % 4] - predicted[at / 4][at % 4];
    }
    left_operand rounded;
    round_to(rounded, errors);
    multiply(solved, rounded, solve_);
    round_to(updates, solved);
  }

  /// Makes o of queries * S and writes it. `out` starts at the warp's first column.
  __device__ void write_output(matrix<bf16> out, sixteen_sums& o,
                               const left_operand& updates) const {
    multiply(o, updates, scores_);
    scale(o, output_scale_);
    const int first_row = lane() % 4 * 2;
    bf16* first = out.row(place.first_token + first_row) + lane() / 4 * 2;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int row = at / 2 * 8 + at % 2;
      store_if(first_row + row < place.tokens, first + row * out.stride,
               pack(o[at / 2][at % 2], o[at / 2][at % 2 + 2]));
    }
  }

  const tile place;

private:
  __device__ static unsigned lane() {
    return threadIdx.x % warp_size;
  }

  uint4 solve_;
  uint4 scores_;
  float4 output_scale_;
  sixteen_sums values_;
};

}  // namespace troupe::kernels::cuda::kda
