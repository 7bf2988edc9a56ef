// Mamba-2 a token at a time, for decodes and chains. The time is that of reading and writing the
// states, so a block asks for its 32 KiB of one first, and convolves its inputs while they arrive.
//
// Every block of a group convolves B and C for itself. In a decode that needs no order among them:
// the row of the history that one of them writes is the one that no tap reaches. A chain's rows are
// filed by a second kernel.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/global_memory.cuh"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/rings.hpp"
#include "troupe/kernels/cuda/ssm/inputs.cuh"

namespace troupe::kernels::cuda {
namespace ssm {
namespace {

constexpr int threads = 256;
/// Each thread has this many `float4` of the state, `threads` apart.
constexpr int depth = 8;
constexpr int slab_floats = threads * depth * 4;

/// What a block does with which rows.
struct token_run {
  int first_token;
  int tokens;
  bool advances;
};

__device__ token_run run_of(const decode_tables& /*tables*/, int sequence) {
  return {sequence, 1, true};
}

__device__ token_run run_of(const chain_tables& tables, int sequence) {
  const token_chain chain = tables.chains.device[sequence];
  return {chain.first_token, tables.tokens_of(chain), tables.folds()};
}

/// Blocks are [slabs of a head's rows, heads, sequences].
template <int StateSize, class Tables>
__global__ void __launch_bounds__(threads, 3) follow(const __grid_constant__ ssm_op<Tables> op) {
  constexpr bool is_decode = std::is_same_v<Tables, decode_tables>;
  constexpr int slab_rows = slab_floats / StateSize;
  constexpr int row_threads = StateSize / 4;
  constexpr int pass_rows = threads / row_threads;
  constexpr int row_warps = ceil_div(row_threads, warp_size);
  __shared__ float4 convolved[2 * row_threads + slab_rows / conv_channels];  // [B | C | x]
  __shared__ float reads[slab_rows][row_warps];
  static_assert(sizeof convolved / sizeof(float4) <= threads);

  allow_next_kernel();
  const ssm_shape& shape = op.shape;
  const int thread = static_cast<int>(threadIdx.x), head = static_cast<int>(blockIdx.y);
  const int sequence = static_cast<int>(blockIdx.z), group = head / shape.group_heads();
  const int first_row = head * shape.head_size + static_cast<int>(blockIdx.x) * slab_rows;
  const int rows = min(slab_rows, (head + 1) * shape.head_size - first_row);
  const recent_rows history(op.history(), op.in, op.tables, sequence);
  auto* const slab = reinterpret_cast<float4*>(op.slots.matrices(history.state) +
                                               std::int64_t{first_row} * StateSize);
  if (thread == 0) {
    prefetch_to_l2(slab, rows * StateSize * sizeof(float));
  }
  const int own = thread % row_threads * conv_channels;
  const int x_index = (thread - 2 * row_threads) * conv_channels;
  const bool convolves = x_index < rows;
  const int channel = thread < row_threads ? shape.b_column(group) + own
                      : x_index < 0        ? shape.c_column(group) + own
                                           : first_row + (convolves ? x_index : 0);
  const convolution conv(op.weights, channel);
  const head_steps steps(op.weights, head);
  const float skip = op.weights.skip[head];
  await_inputs();

  const token_run run = run_of(op.tables, sequence);
  uint2 inputs[ssm_conv_width] = {};
  const auto load_inputs = [&](int token) {
#pragma unroll
    for (int tap = 0; tap < ssm_conv_width; ++tap) {
      if (convolves) {
        const bf16* const row = history.at(history.start + token + tap + 1 - ssm_conv_width);
        inputs[tap] = *reinterpret_cast<const uint2*>(row + channel);
      }
    }
    return op.step_logits.row(run.first_token + token)[head];
  };
  bf16 step_logit = load_inputs(0);
  const auto row_of = [&](int pass) { return pass * pass_rows + thread / row_threads; };
  float4 state[depth];
#pragma unroll
  for (int pass = 0; pass < depth; ++pass) {
    state[pass] = row_of(pass) < rows ? __ldcs(slab + pass * threads + thread) : float4{};
  }

  for (int token = 0; token < run.tokens; ++token) {
    const bool is_last = token + 1 == run.tokens;
    if (convolves) {
      convolved[thread] = conv.apply(inputs);
      if (is_decode &&
          (x_index >= 0 || first_row == group * shape.group_heads() * shape.head_size)) {
        *reinterpret_cast<uint2*>(history.rings.row(history.state, history.start) + channel) =
            inputs[ssm_conv_width - 1];
      }
    }
    const token_step step = steps.of(step_logit);
    const float decay = exp2f(step.log_decay);
    if (!is_last) {
      step_logit = load_inputs(token + 1);
    }
    __syncthreads();

    const float4 b = convolved[thread % row_threads];
    const float4 c = convolved[row_threads + thread % row_threads];
    const auto* const x = reinterpret_cast<const float*>(convolved + 2 * row_threads);
    float y = thread < rows ? skip * x[thread] : 0;
#pragma unroll
    for (int pass = 0; pass < depth; ++pass) {
      const bool exists = row_of(pass) < rows;
      const float added = exists ? step.size * x[row_of(pass)] : 0;
      float4& s = state[pass];
      s = {decay * s.x + added * b.x, decay * s.y + added * b.y, decay * s.z + added * b.z,
           decay * s.w + added * b.w};
      if (exists && is_last && run.advances) {
        __stcs(slab + pass * threads + thread, s);
      }
      constexpr int lanes = row_threads / row_warps;
      const float read = warp_sum<lanes>(s.x * c.x + s.y * c.y + s.z * c.z + s.w * c.w);
      if (thread % lanes == 0) {
        reads[row_of(pass)][thread % row_threads / lanes] = read;
      }
    }
    __syncthreads();
    if (thread < rows && !op.out.empty()) {
#pragma unroll
      for (const float part : reads[thread]) {
        y += part;
      }
      op.out.row(run.first_token + token)[first_row + thread] = narrow(y);
    }
  }
}

template <class Tables>
void launch_follow(const context& on, const ssm_op<Tables>& op, int sequences) {
  const auto slabs = ceil_div(static_cast<int>(op.shape.head_floats()), slab_floats);
  for_state_size(op.shape.state_size, [&](auto size) {
    launch(on, follow<decltype(size)::value, Tables>,
           {dim3(slabs, op.shape.heads, sequences), threads}, op);
  });
}

}  // namespace
}  // namespace ssm

void cuda_backend::ssm_decode(const ssm_op<decode_tables>& op) {
  if (!op.out.empty()) {
    ssm::launch_follow(context_, op, op.out.rows);
  }
}

void cuda_backend::ssm_chains(const ssm_op<chain_tables>& op) {
  if (op.tables.chains.empty()) {
    return;
  }
  ssm::launch_follow(context_, op, op.tables.chains.size());
  if (op.tables.folds()) {
    keep_rows(context_, op.history(), op.in, op.tables);
  }
}

}  // namespace troupe::kernels::cuda
