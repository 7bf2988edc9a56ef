// KDA decode in one kernel. A block takes one head of a few sequences, so that they share the
// gates' weights, and streams their states through its registers one after another.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/kda/journal.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda {
namespace kda {
namespace {

/// With one, a block's set-up leaves memory idle. With many, its last wave does.
constexpr int usual_sequences = 3;

/// Blocks are [heads, groups of sequences].
template <delta_rule Rule>
__global__ void __launch_bounds__(warps* warp_size, blocks_per_multiprocessor)
    decode(const __grid_constant__ kda_decode_op op) {
  auto& memory = dynamic_shared<step_memory>();
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const int head = blockIdx.x;
  const int first = blockIdx.y * op.out.rows / gridDim.y;
  const int count = (blockIdx.y + 1) * op.out.rows / gridDim.y - first;

  const physical_state first_state = op.states[first];
  const float a_log = op.weights.a_log[head];
  if (warp < count) {
    prefetch_history(op, op.states[first + warp], head);
    if (const journal_use use = op.use_of(first + warp); lane == 0) {
      prefetch_updates(op.journals.of(use.journal, head), use.noted);
    }
  }
  prefetch_matrix(op.slots, first_state, head);
  load_weights<Rule>(memory, op.weights, head);
  await_inputs();
  allow_next_kernel();  // Any sooner, its loads of weights would delay the previous kernel's.

  // The first state is asked for before anything is computed, and each later one early too.
  [[maybe_unused]] const gate_rows<Rule, most_tokens> low(
      warp < bands ? op.in.decay_low : op.in.gate_low, first, count);
  const bf16 beta_logit = op.in.beta_logit.row(first + min(lane, count - 1))[head];
  const auto convolve = [&](int item) {  // Three items to a sequence: its q, k and v.
    return convolution<Rule>(op, op.states[first + item / 3], first + item / 3, 0, item % 3, head);
  };
  const auto finish = [&](const convolution<Rule>& loaded, int item) {
    loaded.move_history();
    loaded.finish(memory, item / 3);
  };
  const auto early = convolve(min(warp, 3 * count - 1));
  state_rows state;
  state.load(op.slots.matrices(first_state), head);
  if constexpr (Rule == delta_rule::kimi) {
    compute_gates(memory, low, __expf(a_log));
  } else {
    compute_gates(memory, op.in, first + min(warp, count - 1), head, __expf(a_log));
  }
  if (warp < 3 * count) {
    finish(early, warp);
  }
  for (int item = warp + warps; item < 3 * count; item += warps) {
    finish(convolve(item), item);
  }
  const float betas = sigmoid(widen(beta_logit));
  journal_use use = op.use_of(first);
  noted_updates noted;
  noted.load(op.journals.of(use.journal, head), use.noted);
  __syncthreads();

  for (int at = 0; at < count; ++at) {
    const int next = first + min(at + 1, count - 1);
    const physical_state next_state = op.states[next];
    const journal_use next_use = op.use_of(next);
    const token_vectors& token = memory.tokens[at];
    partial_reads& reads = memory.reads[at % 2];
    if (at + 1 < count) {
      prefetch_matrix(op.slots, next_state, head);
    }
    noted.replay(state);
    state.decay_and_read(token, reads);
    __syncthreads();
    const float4 delta = correction(token, reads, __shfl_sync(all_lanes, betas, at));
    if (use.writes) {
      state.update(token, delta);
      state.store();
    } else if (warp == warps - 1) {
      note_update(op.journals.of(use.journal, head)[use.noted], token, delta);
    }
    use = next_use;
    if (at + 1 < count) {
      noted.load(op.journals.of(use.journal, head), use.noted);
      state.load(op.slots.matrices(next_state), head);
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
  launch(context_, kernel, {blocks, kda::warps * warp_size, sizeof(kda::step_memory)}, op);
}

}  // namespace troupe::kernels::cuda
