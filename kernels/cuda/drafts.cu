// The small operations of speculation.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/octet.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int row_threads = 512;

/// A thread for each of an operation's sequences.
template <class Op>
__global__ void apply_to_each(const __grid_constant__ Op op, int count) {
  await_inputs();
  if (const int index = static_cast<int>(blockIdx.x * warp_size + threadIdx.x); index < count) {
    op.apply(index);
  }
}

template <class Op>
void launch_on_each(const context& on, const Op& op, int count) {
  if (count > 0) {
    launch(on, apply_to_each<Op>, {dim3(ceil_div(count, warp_size)), warp_size}, op, count);
  }
}

/// A gate (launch.cuh).
__global__ void settle_kernel() {
  await_inputs();
  allow_next_kernel();
}

/// A thread reads the same places of `in` both times.
template <class In>
__device__ void rms_norm(bf16* out, const In* in, const float* weight, int size, float epsilon) {
  float squares = 0;
  for (int at = threadIdx.x * row_alignment; at < size; at += row_threads * row_alignment) {
    squares += sum_of_squares(load(in + at));
  }
  const float scale = rsqrtf(block_sum(squares) / static_cast<float>(size) + epsilon);
  for (int at = threadIdx.x * row_alignment; at < size; at += row_threads * row_alignment) {
    store(out + at, combine(load(in + at), load(weight + at),
                            [=](float value, float factor) { return value * scale * factor; }));
  }
}

/// Blocks are [tokens, halves of a row].
__global__ void __launch_bounds__(row_threads) join_inputs_kernel(const join_inputs_op op) {
  allow_next_kernel();
  await_inputs();
  const int token = static_cast<int>(blockIdx.x), size = op.embeddings.columns;
  if (blockIdx.y == 1) {
    rms_norm(op.out.row(token) + size, op.output_before(token), op.output_norm, size, op.epsilon);
    return;
  }
  rms_norm(op.out.row(token), op.embeddings.row(token), op.embedding_norm, size, op.epsilon);
  for (int at = threadIdx.x * row_alignment; at < size; at += row_threads * row_alignment) {
    store(op.embeddings.row(token) + at, octet{});
  }
}

__global__ void __launch_bounds__(row_threads) keep_outputs_kernel(const keep_outputs_op op) {
  await_inputs();
  const last_output last = op.rows.device[blockIdx.x];
  const auto* const from = reinterpret_cast<const uint4*>(op.output_at(last));
  auto* const to = reinterpret_cast<uint4*>(op.last_outputs.row(last.state, 0));
  for (int at = threadIdx.x; at < op.outputs.columns / row_alignment; at += row_threads) {
    to[at] = from[at];
  }
}

}  // namespace

void cuda_backend::settle() {
  launch(context_, settle_kernel, {dim3(1), dim3(1)});
}

void cuda_backend::rewind(const rewind_op& op) {
  launch_on_each(context_, op, op.sequences.size());
}

void cuda_backend::accept(const accept_op& op) {
  launch_on_each(context_, op, op.chains.size());
}

void cuda_backend::join_inputs(const join_inputs_op& op) {
  if (!op.out.empty()) {
    launch(context_, join_inputs_kernel, {dim3(op.out.rows, 2), row_threads}, op);
  }
}

void cuda_backend::keep_outputs(const keep_outputs_op& op) {
  if (!op.rows.empty()) {
    launch(context_, keep_outputs_kernel, {dim3(op.rows.size()), row_threads}, op);
  }
}

}  // namespace troupe::kernels::cuda
