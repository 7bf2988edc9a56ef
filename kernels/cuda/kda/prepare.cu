// The part of KDA prefill that needs no state. One warp makes one tile's record, a band of 32
// channels at a time, and a lane holds all 16 tokens of one channel.
#include <algorithm>

#include "troupe/kernels/cuda/kda/gates.cuh"
#include "troupe/kernels/cuda/kda/tile_builder.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda::kda {
namespace {

/// As many as a multiprocessor has registers for: one block on Hopper, and two elsewhere.
constexpr int most_warps = 12;

/// The tile's tokens follow four rows, of which the convolution needs the last three.
constexpr int window_rows = tile_tokens + kda_conv_width;

struct warp_memory {
  bf16 windows[64][band_size];  ///< q's, k's and v's, and padding for the last load.
  tile places[2];               ///< This tile's and the next one's; registers are scarce.
  union {
    float4 logits[4][41];  ///< [four tokens][channel], padded against bank conflicts.
    tile_builder::workspace builder;
  };
};

struct prepare_memory {
  up_projection decay_up;
  float4 half_taps[3][kda_head_size];  ///< By position.
  float scaled_bias[kda_head_size];    ///< By position, times log2(e).
  warp_memory of_warp[most_warps];     ///< Only those of the block's warps exist.
};

/// Where a warp finds a tile's inputs. Making it starts the first loads.
template <delta_rule Rule>
class tile_inputs {
public:
  __device__ tile_inputs(const kda_prefill_op& op, tile place, int head, warp_memory& memory)
      : tokens(place.tokens), decay_low(op.in.decay_low, place.first_token, place.tokens) {
    const int lane = threadIdx.x % warp_size;
    const int channel = lane % 4 * 8;
    // A short tile repeats its last token, whose beta of zero makes it harmless.
    const auto token = [&](int index) { return place.first_token + min(index, place.tokens - 1); };
    const int earlier = token(lane / 4 - kda_history_rows);
    if constexpr (Rule == delta_rule::gated) {
      decay_logit = op.in.decay_low.row(token(lane))[head];
      starts_in_history_ = input_rows(place).is_history(earlier);
    }
    rows_[0] = input_rows(place).row(op, earlier) + channel;
    rows_[1] = op.in.qkv.row(token(lane / 4)) + channel;
    rows_[2] = op.in.qkv.row(token(lane / 4 + 8)) + channel;
    fetch_band(memory, 0, op.weights, head);
  }

  __device__ void fetch_band(warp_memory& memory, int band, const kda_weights& weights,
                             int head) const {
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int part = 0; part < 3; ++part) {
      bf16* to = &memory.windows[part * window_rows + lane / 4][lane % 4 * 8];
      const int offset = qkv_column<Rule>(weights, part, head) + band * band_size;
      const int in_history = weights.history_column(part, head) + band * band_size;
      if (lane / 4 < kda_history_rows) {
        copy_async(to + band_size, rows_[0] + (starts_in_history_ ? in_history : offset));
      }
      copy_async(to + kda_conv_width * band_size, rows_[1] + offset);
      copy_async(to + (kda_conv_width + 8) * band_size, rows_[2] + offset);
    }
    commit_copies();
  }

  int tokens;
  gate_rows<Rule, tile_tokens> decay_low;
  bf16 decay_logit{};  ///< Of token `lane`, if gated.

private:
  const bf16* rows_[3];
  bool starts_in_history_ = false;  ///< Of `rows_[0]`; it matters only if gated.
};

/// Channel `channel_at(lane)` of the three windows, two rows to a register.
class channel_windows {
public:
  __device__ explicit channel_windows(const warp_memory& memory) {
    const int lane = threadIdx.x % warp_size;
    await_copies<0>();
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      load_tiles_transposed(pairs_[at],
                            &memory.windows[at * 8 + lane / 8 * 2 + lane % 2][lane % 8 / 2 * 8]);
    }
    __syncwarp();
  }

  /// With h = x / 2, silu(x) is h + h * tanh(h), which takes one special function and not two.
  __device__ void convolve(float (&out)[tile_tokens], int part, float4 half_taps) const {
    const auto input = [&](int row) {
      const int pair = (part * window_rows + row) / 2;
      const float2 values = unpack(pairs_[pair / 4][pair % 4]);
      return row % 2 == 0 ? values.x : values.y;
    };
#pragma unroll
    for (int token = 0; token < tile_tokens; ++token) {
      const float half = half_taps.x * input(token + 1) + half_taps.y * input(token + 2) +
                         half_taps.z * input(token + 3) + half_taps.w * input(token + 4);
      out[token] = half + half * fast_tanh(half);
    }
  }

private:
  std::uint32_t pairs_[8][4];
};

/// The decays of a lane's channel; 1 beyond the tile's end.
__device__ void compute_decays(float (&decays)[tile_tokens], const prepare_memory& block,
                               warp_memory& memory, const tile_inputs<delta_rule::kimi>& in,
                               int band, float rate) {
  const int lane = threadIdx.x % warp_size;
  const auto padded = [](int channel) { return channel + channel / 8 * 2; };
  float logits[4][4];
  in.decay_low.project(logits, block.decay_up, band);
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const auto logit = [&](int token) {
      return lane % 4 * 4 + token < in.tokens ? logits[at][token] : -INFINITY;
    };
    memory.logits[lane % 4][padded(lane / 4 * 4) + at] = {logit(0), logit(1), logit(2), logit(3)};
  }
  __syncwarp();
  const float bias = block.scaled_bias[band * band_size + lane];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    const float4 four = memory.logits[at][padded(channel_at(lane))];
    decays[4 * at] = decay_factor(four.x * log2_e + bias, rate);
    decays[4 * at + 1] = decay_factor(four.y * log2_e + bias, rate);
    decays[4 * at + 2] = decay_factor(four.z * log2_e + bias, rate);
    decays[4 * at + 3] = decay_factor(four.w * log2_e + bias, rate);
  }
  __syncwarp();
}

__device__ void compute_decays(float (&decays)[tile_tokens], const prepare_memory& block,
                               warp_memory& /*memory*/, const tile_inputs<delta_rule::gated>& in,
                               int /*band*/, float rate) {
  const float own = decay_factor(widen(in.decay_logit) * log2_e + block.scaled_bias[0], rate);
#pragma unroll
  for (int token = 0; token < tile_tokens; ++token) {
    const float decay = __shfl_sync(all_lanes, own, token);
    decays[token] = token < in.tokens ? decay : 1;
  }
}

template <delta_rule Rule>
__device__ void load_weights(prepare_memory& block, const kda_weights& weights, int head) {
  if (Rule == delta_rule::kimi && threadIdx.x / warp_size < bands) {
    block.decay_up.load_band(weights.decay_up, head, threadIdx.x / warp_size);
  }
  for (int at = threadIdx.x; at < 3 * kda_head_size; at += blockDim.x) {
    const int part = at / kda_head_size, position = at % kda_head_size;
    const int column = qkv_column<Rule>(weights, part, head) + channel_at(position);
    const float4 taps = reinterpret_cast<const float4*>(weights.conv)[column];
    block.half_taps[part][position] = {taps.x / 2, taps.y / 2, taps.z / 2, taps.w / 2};
    if (part == 0) {
      block.scaled_bias[position] =
          weights.dt_bias[Rule == delta_rule::kimi ? column : head] * log2_e;
    }
  }
  __syncthreads();
}

/// Blocks are [heads, any number].
template <delta_rule Rule>
__global__ void __launch_bounds__(most_warps* warp_size, 1)
    prepare(const __grid_constant__ kda_prefill_op op, const __grid_constant__ tile_plan plan) {
  auto& block = dynamic_shared<prepare_memory>();
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const int head = blockIdx.x;
  warp_memory& memory = block.of_warp[warp];
  const float rate = __expf(op.weights.a_log[head]);
  load_weights<Rule>(block, op.weights, head);
  await_inputs();
  allow_next_kernel();  // Not earlier: the recurrence relies on this kernel's wait.

  int index = warp * gridDim.y + blockIdx.y;
  if (index >= plan.count) {
    return;
  }
  const int step = blockDim.x / warp_size * gridDim.y;
  const auto fetch_place = [&](int slot, int tile_index) {
    if (lane == 0 && tile_index < plan.count) {
      copy_async(&memory.places[slot], &plan.tiles[tile_index]);
    }
  };
  fetch_place(0, index);
  tile_inputs<Rule> in(op, plan.tiles[index], head, memory);
  for (int slot = 0; index < plan.count; index += step, slot ^= 1) {
    tile_builder builder(plan.record(head, index), memory.builder);
    fetch_place(slot ^ 1, index + step);
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      const int position = band * band_size + lane;
      const channel_windows windows(memory);
      if (band + 1 < bands) {
        in.fetch_band(memory, band + 1, op.weights, head);
      }
      float q[tile_tokens], k[tile_tokens], v[tile_tokens], decays[tile_tokens];
      windows.convolve(v, 2, block.half_taps[2][position]);
      builder.add_values(position, v);
      compute_decays(decays, block, memory, in, band, rate);
      windows.convolve(q, 0, block.half_taps[0][position]);
      windows.convolve(k, 1, block.half_taps[1][position]);
      builder.add_keys(position, q, k, decays);
    }
    const tile place = memory.places[slot];
    const bool in_tile = lane % tile_tokens < place.tokens;
    const bf16 beta_logit =
        op.in.beta_logit.row(place.first_token + (in_tile ? lane % tile_tokens : 0))[head];
    if (index + step < plan.count) {
      in = tile_inputs<Rule>(op, memory.places[slot ^ 1], head, memory);
    }
    builder.finish(place, in_tile ? sigmoid(widen(beta_logit)) : 0);
    if (lane == 0) {
      store_release(plan.is_ready(head, index), 1);
    }
    if (place.has_checkpoint) {
      save_history<Rule>(op, input_rows(place), place.first_token + place.tokens, head,
                         place.checkpoint);
    }
  }
}

}  // namespace

void prepare_tiles(const context& on, const kda_prefill_op& op, const tile_plan& plan) {
  const int heads = op.weights.heads;
  const int warps = on.hopper() ? most_warps : most_warps / 2;
  const int resident = on.hopper() ? on.multiprocessors() - heads : 2 * on.multiprocessors();
  const dim3 blocks(heads, std::clamp(resident / heads, 1, plan.count));
  const auto bytes = sizeof(prepare_memory) - (most_warps - warps) * sizeof(warp_memory);
  const auto kernel =
      op.weights.rule == delta_rule::kimi ? prepare<delta_rule::kimi> : prepare<delta_rule::gated>;
  launch(on, kernel, {blocks, dim3(warps * warp_size), bytes}, op, plan);
}

}  // namespace troupe::kernels::cuda::kda
