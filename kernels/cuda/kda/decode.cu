// KDA decode in one kernel. A block takes one head of a few sequences, so that they share the
// gates' weights, and streams their states through its registers one after another.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/kda/gates.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda {
namespace kda {
namespace {

constexpr int warps = 2 * bands;  // One for each band of each gate.
constexpr int blocks_per_multiprocessor = 2;
constexpr int most_sequences = 8;  // In one block.
/// With one, a block's set-up leaves memory idle. With many, its last wave does.
constexpr int usual_sequences = 3;
constexpr int rows_per_warp = kda_head_size / warps;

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

struct decode_memory {
  union {
    up_projection ups[2];
    partial_reads reads[2];  ///< Sequences alternate, so that each needs one barrier only.
  };
  token_vectors tokens[most_sequences];
  float4 taps[3][4][warp_size];  ///< [q | k | v][channel % 4][channel / 4]
  head_vector dt_bias;
  head_vector norm;
};

__device__ float4 operator*(float scale, float4 a) {
  return {scale * a.x, scale * a.y, scale * a.z, scale * a.w};
}

__device__ float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ float head_dot(float4 a, float4 b) {
  return warp_sum(a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w);
}

__device__ float4 sum_of_warps(const float4 (&shares)[warps][warp_size]) {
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
  /// Item `3 * i + part` is of the block's `i`th sequence.
  __device__ convolution(const kda_decode_op& op, int first_token, int item, int head)
      : item_(item), row_length_(3 * op.weights.width() / 4) {
    const int token = first_token + item / 3, part = item % 3;
    const int lane = threadIdx.x % warp_size;
    bf16* history = op.slots.history(op.states[token]) + op.weights.history_column(part, head);
    const bf16* current = op.in.qkv.row(token) + qkv_column<Rule>(op.weights, part, head);
    history_ = reinterpret_cast<uint2*>(history) + lane;
    window_[kda_history_rows] = reinterpret_cast<const uint2*>(current)[lane];
#pragma unroll
    for (int row = 0; row < kda_history_rows; ++row) {
      window_[row] = history_[row * row_length_];
    }
  }

  /// Moves the history along too.
  __device__ void finish(decode_memory& memory) const {
    const int part = item_ % 3, lane = threadIdx.x % warp_size;
#pragma unroll
    for (int row = 0; row < kda_history_rows; ++row) {
      history_[row * row_length_] = window_[row + 1];
    }
    const auto channel = [&](int at) { return activation(at, memory.taps[part][at][lane]); };
    float4 values{channel(0), channel(1), channel(2), channel(3)};
    if (part < 2) {
      const float length = part == 0 ? kda_query_length : 1;
      values = length * rsqrtf(head_dot(values, values) + kda_length_epsilon) * values;
    }
    memory.tokens[item_ / 3].qkv[part].lanes[lane] = values;
  }

private:
  __device__ float activation(int channel, float4 taps) const {
    const auto input = [&](int row) {
      const float2 pair = unpack(channel < 2 ? window_[row].x : window_[row].y);
      return channel % 2 == 0 ? pair.x : pair.y;
    };
    return silu(taps.x * input(0) + taps.y * input(1) + taps.z * input(2) + taps.w * input(3));
  }

  int item_;
  int row_length_;
  uint2* history_;
  uint2 window_[kda_conv_width];
};

/// A warp's 16 rows of one head's state; a lane has four columns.
class state_rows {
public:
  __device__ void load(const state_slots& slots, physical_state state, int head) {
    home_ = reinterpret_cast<float4*>(slots.matrices(state) + head * kda_matrix_size) +
            first_row() * warp_size + threadIdx.x % warp_size;
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      rows_[row] = __ldcs(home_ + row * warp_size);
    }
  }

  __device__ void decay_and_read(const token_vectors& token, partial_reads& reads) {
    float4 by_query{}, by_key{};
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      rows_[row] = token.gates[0].channels[first_row() + row] * rows_[row];
      by_query = by_query + token.qkv[0].channels[first_row() + row] * rows_[row];
      by_key = by_key + token.qkv[1].channels[first_row() + row] * rows_[row];
    }
    reads.by_query[threadIdx.x / warp_size][threadIdx.x % warp_size] = by_query;
    reads.by_key[threadIdx.x / warp_size][threadIdx.x % warp_size] = by_key;
  }

  __device__ void update_and_store(const token_vectors& token, float4 delta) const {
#pragma unroll
    for (int row = 0; row < rows_per_warp; ++row) {
      __stcs(home_ + row * warp_size,
             rows_[row] + token.qkv[1].channels[first_row() + row] * delta);
    }
  }

private:
  __device__ static int first_row() {
    return threadIdx.x / warp_size * rows_per_warp;
  }

  float4* home_;
  float4 rows_[rows_per_warp];
};

template <delta_rule Rule>
__device__ void load_weights(decode_memory& memory, const kda_weights& weights, int head) {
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
  if constexpr (Rule == delta_rule::kimi) {
    memory.ups[warp / bands].load_band(warp < bands ? weights.decay_up : weights.gate_up, head,
                                       warp % bands);
  }
  await_copies<0>();
  __syncthreads();
}

/// The whole block asks for one head's matrix.
__device__ void prefetch_matrix(const state_slots& slots, physical_state state, int head) {
  constexpr int share = kda_matrix_size / warps;
  if (threadIdx.x % warp_size == 0) {
    prefetch_to_l2(slots.matrices(state) + head * kda_matrix_size + threadIdx.x / warp_size * share,
                   share * sizeof(float));
  }
}

/// The whole block asks for one head's histories. A warp takes a sequence.
__device__ void prefetch_histories(const kda_decode_op& op, int first, int count, int head) {
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  if (warp < count && lane < 3 * kda_history_rows) {
    prefetch_to_l2(op.slots.history(op.states[first + warp]) + lane * op.weights.width() +
                       head * kda_head_size,
                   kda_head_size * sizeof(bf16));
  }
}

/// The first half of the warps computes the decay, the second the output gate.
__device__ void compute_gates(decode_memory& memory, const low_rank_rows<most_sequences>& low,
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

/// The same under the gated rule, where a warp takes a sequence.
__device__ void compute_gates(decode_memory& memory, const kda_inputs& in, int token, int head,
                              float rate) {
  static_assert(warps == most_sequences);
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const auto* logits =
      reinterpret_cast<const uint2*>(in.gate_low.row(token) + head * kda_head_size);
  const float4 gates = silu_gates(logits[lane]);
  const float decay = head_decay(in.decay_low.row(token)[head], memory.dt_bias.channels[0], rate);
  memory.tokens[warp].gates[0].lanes[lane] = {decay, decay, decay, decay};
  memory.tokens[warp].gates[1].lanes[lane] = gates;
}

/// One warp's work: o = q^T (S + k delta^T), normed and gated.
__device__ void write_output(bf16* out, const token_vectors& token, const partial_reads& reads,
                             float4 delta, const head_vector& norm, float epsilon) {
  const int lane = threadIdx.x % warp_size;
  const float overlap = head_dot(token.qkv[0].lanes[lane], token.qkv[1].lanes[lane]);
  const float4 o = sum_of_warps(reads.by_query) + overlap * delta;
  const float4 gated = rsqrtf(head_dot(o, o) / kda_head_size + epsilon) * o * norm.lanes[lane] *
                       token.gates[1].lanes[lane];
  reinterpret_cast<uint2*>(out)[lane] = {pack(gated.x, gated.y), pack(gated.z, gated.w)};
}

/// Blocks are [heads, groups of sequences].
template <delta_rule Rule>
__global__ void __launch_bounds__(warps* warp_size, blocks_per_multiprocessor)
    decode(const __grid_constant__ kda_decode_op op) {
  auto& memory = dynamic_shared<decode_memory>();
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const int head = blockIdx.x;
  const int first = blockIdx.y * op.out.rows / gridDim.y;
  const int count = (blockIdx.y + 1) * op.out.rows / gridDim.y - first;

  allow_next_kernel();
  const physical_state first_state = op.states[first];
  const float a_log = op.weights.a_log[head];
  prefetch_histories(op, first, count, head);
  prefetch_matrix(op.slots, first_state, head);
  load_weights<Rule>(memory, op.weights, head);
  await_inputs();

  // The first state is asked for before anything is computed, and each later one early too.
  [[maybe_unused]] const gate_rows<Rule, most_sequences> low(
      warp < bands ? op.in.decay_low : op.in.gate_low, first, count);
  const bf16 beta_logit = op.in.beta_logit.row(first + min(lane, count - 1))[head];
  const convolution<Rule> early(op, first, min(warp, 3 * count - 1), head);
  state_rows state;
  state.load(op.slots, first_state, head);
  if constexpr (Rule == delta_rule::kimi) {
    compute_gates(memory, low, __expf(a_log));
  } else {
    compute_gates(memory, op.in, first + min(warp, count - 1), head, __expf(a_log));
  }
  if (warp < 3 * count) {
    early.finish(memory);
  }
  for (int item = warp + warps; item < 3 * count; item += warps) {
    convolution<Rule>(op, first, item, head).finish(memory);
  }
  const float betas = sigmoid(widen(beta_logit));
  __syncthreads();

  for (int at = 0; at < count; ++at) {
    const physical_state next = op.states[first + min(at + 1, count - 1)];
    const token_vectors& token = memory.tokens[at];
    partial_reads& reads = memory.reads[at % 2];
    state.decay_and_read(token, reads);
    if (at + 1 < count) {
      prefetch_matrix(op.slots, next, head);
    }
    __syncthreads();
    const float4 delta = __shfl_sync(all_lanes, betas, at) *
                         (token.qkv[2].lanes[lane] + -1.0F * sum_of_warps(reads.by_key));
    state.update_and_store(token, delta);
    if (at + 1 < count) {
      state.load(op.slots, next, head);
    }
    if (warp == at) {
      write_output(op.out.row(first + at) + head * kda_head_size, token, reads, delta, memory.norm,
                   op.weights.norm_epsilon);
    }
  }
}

}  // namespace
}  // namespace kda

void cuda_backend::kda_decode(const kda_decode_op& op) {
  if (op.out.empty()) {
    return;
  }
  // Every wave of blocks is full.
  const int groups_per_wave =
      std::max(1, context_.multiprocessors() * kda::blocks_per_multiprocessor / op.weights.heads);
  const int waves = ceil_div(op.out.rows, groups_per_wave * kda::usual_sequences);
  const dim3 blocks(op.weights.heads, std::min(op.out.rows, waves * groups_per_wave));
  const auto kernel = op.weights.rule == delta_rule::kimi ? kda::decode<delta_rule::kimi>
                                                          : kda::decode<delta_rule::gated>;
  launch(context_, kernel, {blocks, kda::warps * warp_size, sizeof(kda::decode_memory)}, op);
}

}  // namespace troupe::kernels::cuda
