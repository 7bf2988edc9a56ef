// KDA over chains. A block takes one head of one chain, and holds its matrix in registers while the
// tokens pass. Verifying and folding are one kernel, with decode's arithmetic, so no state drifts.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/kda/token_step.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda {
namespace kda {
namespace {

static_assert(max_chain_tokens <= most_tokens);

/// Blocks are [heads, chains]. A fold needs no query and no output gate. It waits for the earlier
/// kernels only at its end, so that the layers' folds overlap.
template <delta_rule Rule, bool Folds>
__global__ void __launch_bounds__(warps* warp_size, blocks_per_multiprocessor)
    follow_chain(const __grid_constant__ kda_chain_op op) {
  auto& memory = dynamic_shared<step_memory>();
  const int warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
  const int head = blockIdx.x;

  if constexpr (Folds) {
    allow_next_kernel();
  }
  const token_chain chain = op.tables.chains.device[blockIdx.y];
  const float a_log = op.weights.a_log[head];
  prefetch_matrix(op.slots, chain.state, head);
  if (warp == 0) {
    prefetch_history(op, chain.state, head);
  }
  const bool has_gate = !Folds || warp < bands;
  load_weights<Rule>(memory, op.weights, head, has_gate);
  if constexpr (!Folds) {
    await_inputs();
    allow_next_kernel();  // No sooner, as in decode.cu.
  }

  const int first = chain.first_token, count = op.tables.tokens_of(chain);
  const auto convolve = [&](int token, int part) {
    return convolution<Rule>(op, chain.state, first + token, token, part, head);
  };
  [[maybe_unused]] const gate_rows<Rule, most_tokens> low(
      warp < bands ? op.in.decay_low : op.in.gate_low, first, count);
  const bf16 beta_logit = op.in.beta_logit.row(first + min(lane, count - 1))[head];
  constexpr int parts = Folds ? 2 : 3;
  const auto convolve_item = [&](int item) { return convolve(item / parts, 2 - item % parts); };
  const auto early = convolve_item(min(warp, parts * count - 1));
  state_rows state;
  state.load(op.slots.matrices(chain.state), head);
  if constexpr (Rule == delta_rule::gated) {
    compute_gates(memory, op.in, first + min(warp, count - 1), head, __expf(a_log));
  } else if (has_gate) {
    compute_gates(memory, low, __expf(a_log));
  }
  if (warp < parts * count) {
    early.finish(memory, warp / parts);
  }
  for (int item = warp + warps; item < parts * count; item += warps) {
    convolve_item(item).finish(memory, item / parts);
  }
  const float betas = sigmoid(widen(beta_logit));
  __syncthreads();

  for (int at = 0; at < count; ++at) {
    const token_vectors& token = memory.tokens[at];
    partial_reads& reads = memory.reads[at % 2];
    state.decay_and_read<!Folds>(token, reads);
    __syncthreads();
    const float4 delta = correction(token, reads, __shfl_sync(all_lanes, betas, at));
    state.update(token, delta);
    if (!Folds && warp == at) {
      write_output(op.out.row(first + at) + head * kda_head_size, token, reads, delta, memory.norm,
                   op.weights.norm_epsilon);
    }
  }
  if constexpr (Folds) {
    state.store();
    if (warp < 3) {
      convolve(count - 1, warp).move_history();
    }
    if (blockIdx.x + blockIdx.y == 0) {
      await_inputs();  // So that this launch ends after the earlier ones.
    }
  }
}

template <delta_rule Rule>
auto kernel_for(const chain_tables& tables) {
  return tables.folds() ? follow_chain<Rule, true> : follow_chain<Rule, false>;
}

}  // namespace
}  // namespace kda

void cuda_backend::kda_chains(const kda_chain_op& op) {
  if (op.tables.chains.empty()) {
    return;
  }
  const auto kernel = op.weights.rule == delta_rule::kimi
                          ? kda::kernel_for<delta_rule::kimi>(op.tables)
                          : kda::kernel_for<delta_rule::gated>(op.tables);
  const dim3 blocks(op.weights.heads, op.tables.chains.size());
  launch(context_, kernel, {blocks, kda::warps * warp_size, sizeof(kda::step_memory)}, op);
}

}  // namespace troupe::kernels::cuda
