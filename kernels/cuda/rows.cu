// The operations that treat each row alone. A thread takes eight neighbouring values at a time.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/octet.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int activate_threads = 128;

/// A gate (launch.cuh), so that later kernels may read tables early although `rewind` wrote them.
__global__ void embed_kernel(const embed_op op) {
  await_inputs();
  allow_next_kernel();
  const std::int32_t index = op.sources[blockIdx.x].resolve(op.seats) - op.first_token;
  const bool is_held = index >= 0 && index < op.table.rows;
  for (int at = threadIdx.x * row_alignment; at < op.out.columns;
       at += blockDim.x * row_alignment) {
    octet row = is_held ? load(op.table.row(index) + at) : octet{};
    for (float& value : row.values) {
      value *= op.scale;
    }
    store(op.out.row(blockIdx.x) + at, row);
  }
}

/// A thread's first octet stays in registers. Only rows of over 8,192 values have further ones.
__global__ void __launch_bounds__(max_block_threads) add_norm_kernel(const add_norm_op op) {
  allow_next_kernel();
  const int size = op.out.columns;
  const int first = threadIdx.x * row_alignment;
  const int step = blockDim.x * row_alignment;
  octet weights = first < size ? load(op.weight + first) : octet{};
  const auto bias_at = [&](int at) {
    return op.bias != nullptr && at < size ? load(op.bias + at) : octet{};
  };
  octet sums = bias_at(first);
  float* const residual = op.residual_of(blockIdx.x);
  await_inputs();

  octet kept{};
  float squares = 0;
#pragma unroll 1
  for (int at = first; at < size; at += step) {
    const auto term = [&](int index) {
      const bool exists = !op.update.empty() && index * size < op.update.columns;
      return exists ? load(op.update.row(blockIdx.x) + index * size + at) : octet{};
    };
    sums = (at == first ? sums : bias_at(at)) + load(residual + at) + (term(0) + term(1));
    if (!op.update.empty()) {
      store(residual + at, sums);
    }
    squares += sum_of_squares(sums);
    kept = at == first ? sums : kept;
  }
  const float scale = rsqrtf(block_sum(squares) / static_cast<float>(size) + op.epsilon);
#pragma unroll 1
  for (int at = first; at < size; at += step) {
    if (at != first) {
      kept = load(residual + at);
      weights = load(op.weight + at);
    }
    store(op.out.row(blockIdx.x) + at, combine(kept, weights, [=](float value, float weight) {
            return value * scale * weight;
          }));
  }
}

__global__ void __launch_bounds__(activate_threads) activate_kernel(const activate_op op) {
  allow_next_kernel();
  await_inputs();
  const int at = (blockIdx.y * activate_threads + threadIdx.x) * row_alignment;
  if (at < op.out.columns) {
    const bf16* const gates = op.projected.row(blockIdx.x) + at;
    store(op.out.row(blockIdx.x) + at,
          combine(load(gates), load(gates + (op.activation.gated ? op.out.columns : 0)),
                  [&](float gate, float up) { return activated(op.activation, gate, up); }));
  }
}

__global__ void select_rows_kernel(const select_rows_op op) {
  allow_next_kernel();
  await_inputs();
  const int row = op.rows == nullptr ? static_cast<int>(blockIdx.x) : op.rows[blockIdx.x];
  const auto* const from = reinterpret_cast<const uint4*>(op.in.row(row));
  auto* const to = reinterpret_cast<uint4*>(op.out.row(blockIdx.x));
  for (int at = threadIdx.x; at < op.out.columns / row_alignment; at += blockDim.x) {
    to[at] = from[at];
  }
}

template <class T>
bool is_whole_octets(matrix<T> values) {
  return values.columns % row_alignment == 0 &&
         (reinterpret_cast<std::uintptr_t>(values.data) | values.stride * sizeof(T)) % 16 == 0;
}

/// A block for each row of `op.out`, with a thread for each octet if it can have that many.
template <class Op>
void launch_on_rows(const context& on, void (*kernel)(Op), const Op& op) {
  if (!op.out.empty()) {
    TROUPE_ENSURE(is_whole_octets(op.out));
    const int threads =
        std::min(round_up(op.out.columns / row_alignment, warp_size), max_block_threads);
    launch(on, kernel, {dim3(op.out.rows), dim3(threads)}, op);
  }
}

}  // namespace

void cuda_backend::embed(const embed_op& op) {
  launch_on_rows(context_, embed_kernel, op);
}

void cuda_backend::add_norm(const add_norm_op& op) {
  TROUPE_ENSURE(is_whole_octets(op.residual) && is_whole_octets(op.update));
  TROUPE_ENSURE(op.update.columns <= 2 * op.out.columns);
  launch_on_rows(context_, add_norm_kernel, op);
}

void cuda_backend::activate(const activate_op& op) {
  if (!op.out.empty()) {
    TROUPE_ENSURE(is_whole_octets(op.out) && is_whole_octets(op.projected));
    const dim3 blocks(op.out.rows, ceil_div(op.out.columns, activate_threads * row_alignment));
    launch(context_, activate_kernel, {blocks, activate_threads}, op);
  }
}

void cuda_backend::select_rows(const select_rows_op& op) {
  launch_on_rows(context_, select_rows_kernel, op);
}

}  // namespace troupe::kernels::cuda
