// KDA a token at a time, for decodes and chains. A block has one head: its matrix in registers, and
// the vectors of up to eight tokens in shared memory.
#pragma once

#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/kda/gates.cuh"

namespace troupe::kernels::cuda::kda {

inline constexpr int warps = 2 * bands;  // One for each band of each gate.
inline constexpr int blocks_per_multiprocessor = 2;
inline constexpr int most_tokens = 8;  // In one block.
inline constexpr int rows_per_warp = kda_head_size / warps;

/// 128 channels, of which a lane takes four.
union head_vector {
  float channels[kda_head_size];
  float4 lanes[warp_size];
};

struct token_vectors {
  head_vector qkv[3];
  head_vector gates[2];  ///< The decay, and the output gate.
};

/// Each warp's share of k^T S and q^T S, with S decayed but not yet updated.
struct partial_reads {
  float4 by_key[warps][warp_size];
  float4 by_query[warps][warp_size];
};

struct step_memory {
  union {
    up_projection ups[2];
    partial_reads reads[2];  ///< Tokens alternate, so that each needs one barrier only.
  };
  token_vectors tokens[most_tokens];
  float4 taps[3][4][warp_size];  ///< [q | k | v][channel % 4][channel / 4]
  head_vector dt_bias;
  head_vector norm;
};

__device__ inline float4 operator*(float scale, float4 a) {
  return {scale * a.x, scale * a.y, scale * a.z, scale * a.w};
}

__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float head_dot(float4 a, float4 b) {
  return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
}

__device__ inline float4 sum_of_warps(const float4 (&shares)[warps][warp_size]) {
  float4 sum = shares[0][threadIdx.x % warp_size];
#pragma unroll
  for (int warp = 1; warp < warps; ++warp) {
    sum = sum + shares[warp][threadIdx.x % warp_size];
  }
  return sum;
}

/// One warp's convolution of q, k or v of one token. Making it only starts the loads.
template <delta_rule Rule>
class convolution {
public:
  /// The `earlier` rows before `token` are its sequence's too, and the history comes before them.
  template <class Op>
  __device__ convolution(const Op& op, physical_state state, int token, int earlier, int part,
                         int head)
      : part_(part), row_length_(3 * op.weights.width() / 4) {
    const int lane = threadIdx.x % warp_size;
    const int column = qkv_column<Rule>(op.weights, part, head);
    bf16* history = op.slots.history(state) + op.weights.history_column(part, head);
    history_ = reinterpret_cast<uint2*>(history) + lane;
#pragma unroll
    for (int back = 0; back < kda_conv_width; ++back) {
      window_[kda_history_rows - back] =
          back <= earlier
              ? reinterpret_cast<const uint2*>(op.in.qkv.row(token - back) + column)[lane]
              : history_[(kda_history_rows + earlier - back) * row_length_];
    }
  }

  /// Makes the history end with this token.
  __device__ void move_history() const {
#pragma unroll
    for (int row = 0; row < kda_history_rows; ++row) {
      history_[row * row_length_] = window_[row + 1];
    }
  }

  /// Into the block's `index`th token.
  __device__ void finish(step_memory& memory, int index) const {
    const int lane = threadIdx.x % warp_size;
    const auto channel = [&](int at) { return activation(at, memory.taps[part_][at][lane]); };
    float4 values{channel(0), channel(1), channel(2), channel(3)};
    if (part_ < 2) {
      const float length = part_ == 0 ? kda_query_length : 1;
      values = length * rsqrtf(head_dot(values, values) + kda_length_epsilon) * values;
    }
    memory.tokens[index].qkv[part_].lanes[lane] = values;
  }

private:
  __device__ float activation(int channel, float4 taps) const {
    const auto input = [&](int row) {
      const float2 pair = unpack(channel < 2 ? window_[row].x : window_[row].y);
      return channel % 2 == 0 ? pair.x : pair.y;
    };
    return silu(taps.x * input(0) + taps.y * input(1) + taps.z * input(2) + taps.w * input(3));
  }

  int part_;
  int row_length_;
  uint2* history_;
  uint2 window_[kda_conv_width];
};

/// A warp's 16 rows of one head's state; a lane has four columns.
class state_rows {
public:
  __device__ static int first_row() { return threadIdx.x / warp_size * rows_per_warp; }

  __device__ void load(float* matrices, int head) {
    home_ = reinterpret_cast<float4*>(matrices + head * kda_matrix_size) + first_row() * warp_size +
            threadIdx.x % warp_size;
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      rows_[row] = __ldcs(home_ + row * warp_size);
    }
  }

  template <bool ReadsByQuery = true>
  __device__ void decay_and_read(const token_vectors& token, partial_reads& reads) {
    float4 by_query{}, by_key{};
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      decay_row(row, token.gates[0].channels[first_row() + row]);
      if constexpr (ReadsByQuery) {
        by_query = by_query + token.qkv[0].channels[first_row() + row] * rows_[row];
      }
      by_key = by_key + token.qkv[1].channels[first_row() + row] * rows_[row];
    }
    if constexpr (ReadsByQuery) {
      reads.by_query[threadIdx.x / warp_size][threadIdx.x % warp_size] = by_query;
    }
    reads.by_key[threadIdx.x / warp_size][threadIdx.x % warp_size] = by_key;
  }

  __device__ void update(const token_vectors& token, float4 delta) {
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      update_row(row, token.qkv[1].channels[first_row() + row], delta);
    }
  }

  /// An earlier token's decay and update. The first half of the lanes have the rows' decays as
  /// their `factor`, and the second half the keys.
  __device__ void repeat(float factor, float4 delta) {
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      decay_row(row, __shfl_sync(all_lanes, factor, row));
      update_row(row, __shfl_sync(all_lanes, factor, rows_per_warp + row), delta);
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      __stcs(home_ + row * warp_size, rows_[row]);
    }
  }

private:
  // The roundings are spelled out, so that a repeat has the same ones.
  __device__ void decay_row(int row, float decay) {
    const auto [x, y, z, w] = rows_[row];
    rows_[row] = {__fmul_rn(decay, x), __fmul_rn(decay, y), __fmul_rn(decay, z),
                  __fmul_rn(decay, w)};
  }

  __device__ void update_row(int row, float key, float4 delta) {
    const auto [x, y, z, w] = rows_[row];
    rows_[row] = {fmaf(key, delta.x, x), fmaf(key, delta.y, y), fmaf(key, delta.z, z),
                  fmaf(key, delta.w, w)};
  }

  float4* home_;
  float4 rows_[rows_per_warp];
};

/// A warp that `has_gate` loads its band of one.
template <delta_rule Rule>
__device__ void load_weights(step_memory& memory, const kda_weights& weights, int head,
                             bool has_gate = true) {
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  if (warp < 3) {
    const float* taps =
        weights.conv + (qkv_column<Rule>(weights, warp, head) + lane * 4) * kda_conv_width;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      copy_async(&memory.taps[warp][at][lane], taps + at * kda_conv_width);
    }
  } else if (warp == 3) {
    if constexpr (Rule == delta_rule::kimi) {
      copy_async(&memory.dt_bias.lanes[lane], weights.dt_bias + head * kda_head_size + lane * 4);
    } else if (lane == 0) {
      memory.dt_bias.channels[0] = weights.dt_bias[head];
    }
    copy_async(&memory.norm.lanes[lane], weights.norm + lane * 4);
  }
  commit_copies();
  if (Rule == delta_rule::kimi && has_gate) {
    memory.ups[warp / bands].load_band(warp < bands ? weights.decay_up : weights.gate_up, head,
                                       warp % bands);
  }
  await_copies<0>();
  __syncthreads();
}

/// The whole block asks for one head's matrix.
__device__ inline void prefetch_matrix(const state_slots& slots, physical_state state, int head) {
  constexpr int share = kda_matrix_size / warps;
  if (threadIdx.x % warp_size == 0) {
    prefetch_to_l2(slots.matrices(state) + head * kda_matrix_size + threadIdx.x / warp_size * share,
                   share * sizeof(float));
  }
}

/// One warp asks for one head's history.
template <class Op>
__device__ void prefetch_history(const Op& op, physical_state state, int head) {
  if (const int lane = threadIdx.x % warp_size; lane < 3 * kda_history_rows) {
    prefetch_to_l2(op.slots.history(state) + lane * op.weights.width() + head * kda_head_size,
                   kda_head_size * sizeof(bf16));
  }
}

/// The first half of the warps computes the decay, the second the output gate.
__device__ inline void compute_gates(step_memory& memory, const low_rank_rows<most_tokens>& low,
                                     float rate) {
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const int gate = warp / bands;
  float logits[4][2];
  low.project(logits, memory.ups[gate], warp % bands);
  const int quad = warp % bands * band_size / 4 + lane / 4;
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    const float4 x{logits[0][token], logits[1][token], logits[2][token], logits[3][token]};
    float4& result = memory.tokens[lane % 4 * 2 + token].gates[gate].lanes[quad];
    if (gate == 0) {
      const float4 y = log2_e * (x + memory.dt_bias.lanes[quad]);
      result = {decay_factor(y.x, rate), decay_factor(y.y, rate), decay_factor(y.z, rate),
                decay_factor(y.w, rate)};
    } else {
      result = {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
    }
  }
}

/// The same under the gated rule, where a warp takes a token.
__device__ inline void compute_gates(step_memory& memory, const kda_inputs& in, int token, int head,
                                     float rate) {
  static_assert(warps == most_tokens);
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const auto* logits =
      reinterpret_cast<const uint2*>(in.gate_low.row(token) + head * kda_head_size);
  const float4 gates = silu_gates(logits[lane]);
  const float decay = head_decay(in.decay_low.row(token)[head], memory.dt_bias.channels[0], rate);
  memory.tokens[warp].gates[0].lanes[lane] = {decay, decay, decay, decay};
  memory.tokens[warp].gates[1].lanes[lane] = gates;
}

/// delta = beta (v - k^T S), in this lane's columns.
__device__ inline float4 correction(const token_vectors& token, const partial_reads& reads,
                                    float beta) {
  return beta * (token.qkv[2].lanes[threadIdx.x % warp_size] + -1.0F * sum_of_warps(reads.by_key));
}

/// One warp's work: o = q^T (S + k delta^T), normed and gated.
__device__ inline void write_output(bf16* out, const token_vectors& token,
                                    const partial_reads& reads, float4 delta,
                                    const head_vector& norm, float epsilon) {
  const int lane = threadIdx.x % warp_size;
  const float overlap = head_dot(token.qkv[0].lanes[lane], token.qkv[1].lanes[lane]);
  const float4 o = sum_of_warps(reads.by_query) + overlap * delta;
  const float4 gated = rsqrtf(head_dot(o, o) / kda_head_size + epsilon) * o * norm.lanes[lane] *
                       token.gates[1].lanes[lane];
  reinterpret_cast<uint2*>(out)[lane] = {pack(gated.x, gated.y), pack(gated.z, gated.w)};
}

}  // namespace troupe::kernels::cuda::kda
