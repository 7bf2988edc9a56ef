// Norms and turns queries and keys, and files keys and values. A thread takes eight channels, so a
// head lies within one warp. A tile in a page is [tokens, head_size].
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/octet.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int block_threads = 256;
constexpr int most_pairs = gqa_max_head_size / 2;
static_assert(most_pairs <= block_threads);

__device__ void normalize(octet& channels, const octet& weights, int head_size, float epsilon) {
  float squares = sum_of_squares(channels);
  for (int distance = head_size / row_alignment / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(all_lanes, squares, distance);
  }
  const float scale = rsqrtf(squares / static_cast<float>(head_size) + epsilon);
#pragma unroll
  for (int at = 0; at < row_alignment; ++at) {
    channels.values[at] *= scale * weights.values[at];
  }
}

/// `turns[i]` is the cosine and the sine of pair i's angle.
__device__ void rotate(float (&values)[row_alignment], const float2* turns, int channel,
                       int pairs) {
  const bool is_first = channel < pairs;
  const int partner = threadIdx.x % warp_size + (is_first ? pairs : -pairs) / row_alignment;
#pragma unroll
  for (int at = 0; at < row_alignment; ++at) {
    const float other = __shfl_sync(all_lanes, values[at], partner);
    if (channel < 2 * pairs) {
      const float2 turn = turns[(is_first ? channel : channel - pairs) + at];
      values[at] = values[at] * turn.x + (is_first ? -other : other) * turn.y;
    }
  }
}

/// Blocks are [tokens, runs of a row]. Threads past the row's end take part in the shuffles only.
__global__ void __launch_bounds__(block_threads) encode_and_store(const gqa_store_op op) {
  __shared__ float2 turns[most_pairs];
  const auto& [heads, key_heads, head_size] = op.shape;
  const gqa_encoding& encoding = op.encoding;
  const int token = blockIdx.x;
  const int column = (blockIdx.y * block_threads + threadIdx.x) * row_alignment;
  const int head = column / head_size, channel = column % head_size;
  const bool exists = head < heads + 2 * key_heads;
  allow_next_kernel();

  if (threadIdx.x < encoding.pairs) {
    const float angle = static_cast<float>(op.positions[token]) * encoding.frequencies[threadIdx.x];
    float2 turn;
    sincosf(angle, &turn.y, &turn.x);
    turns[threadIdx.x] = {encoding.rotary_factor * turn.x, encoding.rotary_factor * turn.y};
  }
  const bool is_paged = op.cache.base != nullptr;
  const auto [page, row] = op.slots[token];
  const float* const norm = head < heads ? encoding.query_norm : encoding.key_norm;
  octet weights{};
#pragma unroll
  for (int at = 0; at < row_alignment && norm != nullptr; ++at) {
    weights.values[at] = norm[channel + at];
  }
  const octet bias = exists && encoding.bias != nullptr ? load(encoding.bias + column) : octet{};
  __syncthreads();
  await_inputs();

  bf16* const home = op.qkv.row(token) + column;
  const octet given = (exists ? load(home) : octet{}) + bias;
  octet encoded = given;
  if (encoding.query_norm != nullptr) {
    normalize(encoded, weights, head_size, encoding.norm_epsilon);
  }
  rotate(encoded.values, turns, channel, encoding.pairs);

  const bool is_value = head >= heads + key_heads;
  bf16* to = home;
  if (is_paged && head >= heads) {
    to = (is_value ? op.shape.values(op.cache, page, head - heads - key_heads)
                   : op.shape.keys(op.cache, page, head - heads)) +
         row * head_size + channel;
  }
  if (exists) {
    // A choice between whole octets would put both into local memory.
    store(to, combine(given, encoded, [=](float a, float b) { return is_value ? a : b; }));
  }
}

}  // namespace

void cuda_backend::gqa_store(const gqa_store_op& op) {
  if (!op.qkv.empty()) {
    const int columns = op.shape.query_width() + op.shape.cached_width();
    const dim3 blocks(op.qkv.rows, ceil_div(columns, block_threads * row_alignment));
    launch(context_, encode_and_store, {blocks, block_threads}, op);
  }
}

}  // namespace troupe::kernels::cuda
