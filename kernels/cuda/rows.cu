// The operations that treat each row alone. A thread takes eight neighbouring values at a time.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int max_threads = 1024;
constexpr int swiglu_threads = 128;

struct alignas(16) octet {
  float values[row_alignment];
};

__device__ octet load(const float* from) {
  return *reinterpret_cast<const octet*>(from);
}

__device__ octet load(const bf16* from) {
  const uint4 pairs = *reinterpret_cast<const uint4*>(from);
  const float2 a = unpack(pairs.x), b = unpack(pairs.y), c = unpack(pairs.z), d = unpack(pairs.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ void store(float* to, const octet& eight) {
  *reinterpret_cast<octet*>(to) = eight;
}

__device__ void store(bf16* to, const octet& eight) {
  const float* const v = eight.values;
  *reinterpret_cast<uint4*>(to) = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]),
                                   pack(v[6], v[7])};
}

template <class Function>
__device__ octet combine(octet left, const octet& right, Function function) {
#pragma unroll
  for (int at = 0; at < row_alignment; ++at) {
    left.values[at] = function(left.values[at], right.values[at]);
  }
  return left;
}

__device__ float block_sum(float value) {
  __shared__ float of_warp[max_threads / warp_size];
  const int lane = threadIdx.x % warp_size;
  value = warp_sum(value);
  if (lane == 0) {
    of_warp[threadIdx.x / warp_size] = value;
  }
  __syncthreads();
  return warp_sum(lane < blockDim.x / warp_size ? of_warp[lane] : 0);
}

__global__ void embed_kernel(const embed_op op) {
  allow_next_kernel();
  await_inputs();
  const token_source source = op.sources[blockIdx.x];
  const token_id token = source.from_seat ? op.seat_tokens[source.seat.value()] : source.token;
  const std::int32_t index = token - op.first_token;
  const bool is_held = index >= 0 && index < op.table.rows;
  for (int at = threadIdx.x * row_alignment; at < op.out.columns;
       at += blockDim.x * row_alignment) {
    store(op.out.row(blockIdx.x) + at, is_held ? load(op.table.row(index) + at) : octet{});
  }
}

/// A thread's first octet stays in registers. Only rows of over 8,192 values have further ones.
__global__ void __launch_bounds__(max_threads) add_norm_kernel(const add_norm_op op) {
  allow_next_kernel();
  const int size = op.out.columns;
  const int first = threadIdx.x * row_alignment;
  const int step = blockDim.x * row_alignment;
  octet weights = first < size ? load(op.weight + first) : octet{};
  await_inputs();

  float* const residual = op.residual.row(blockIdx.x);
  octet kept{};
  float squares = 0;
#pragma unroll 1
  for (int at = first; at < size; at += step) {
    const octet update = op.update.empty() ? octet{} : load(op.update.row(blockIdx.x) + at);
    const octet sums = combine(load(residual + at), update, [](float a, float b) { return a + b; });
    if (!op.update.empty()) {
      store(residual + at, sums);
    }
    for (const float value : sums.values) {
      squares += value * value;
    }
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

__global__ void __launch_bounds__(swiglu_threads) swiglu_kernel(const swiglu_op op) {
  allow_next_kernel();
  await_inputs();
  const int at = (blockIdx.y * swiglu_threads + threadIdx.x) * row_alignment;
  if (at < op.out.columns) {
    const bf16* const gates = op.gate_up.row(blockIdx.x) + at;
    store(op.out.row(blockIdx.x) + at,
          combine(load(gates), load(gates + op.out.columns),
                  [](float gate, float up) { return silu(gate) * up; }));
  }
}

__global__ void select_rows_kernel(const select_rows_op op) {
  allow_next_kernel();
  await_inputs();
  const auto* const from = reinterpret_cast<const uint4*>(op.in.row(op.rows[blockIdx.x]));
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
    const int threads = std::min(round_up(op.out.columns / row_alignment, warp_size), max_threads);
    launch(on, kernel, {dim3(op.out.rows), dim3(threads)}, op);
  }
}

}  // namespace

void cuda_backend::embed(const embed_op& op) {
  launch_on_rows(context_, embed_kernel, op);
}

void cuda_backend::add_norm(const add_norm_op& op) {
  TROUPE_ENSURE(is_whole_octets(op.residual) && is_whole_octets(op.update));
  launch_on_rows(context_, add_norm_kernel, op);
}

void cuda_backend::swiglu(const swiglu_op& op) {
  if (!op.out.empty()) {
    TROUPE_ENSURE(is_whole_octets(op.out) && is_whole_octets(op.gate_up));
    const dim3 blocks(op.out.rows, ceil_div(op.out.columns, swiglu_threads * row_alignment));
    launch(context_, swiglu_kernel, {blocks, swiglu_threads}, op);
  }
}

void cuda_backend::select_rows(const select_rows_op& op) {
  launch_on_rows(context_, select_rows_kernel, op);
}

}  // namespace troupe::kernels::cuda
