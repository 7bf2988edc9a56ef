// Flash attention over expanded keys and values, for sm_80 and later. A block takes one tile of
// queries, 16 to a warp and in registers, and streams keys and values through two stages.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/mla/expanded.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int block_threads = tile_queries / 16 * warp_size;
constexpr int tile_keys = 64;
constexpr int query_steps = mla_query_size / 16;

/// A row is [shared key | key | value], padded so that eight rows cover all banks.
struct stage {
  alignas(16) bf16 rows[tile_keys][mla_query_size + mla_value_size + row_alignment];
};

__device__ void start_loading(stage& to, const expanded_attention& attention,
                              const query_tile& tile, int first_key) {
  constexpr int row_threads = 8;
  constexpr int run = row_threads * row_alignment;
  const int column = threadIdx.x % row_threads * row_alignment;
#pragma unroll
  for (int first = 0; first < tile_keys; first += block_threads / row_threads) {
    const int key = first + threadIdx.x / row_threads;
    const bool valid = first_key + key >= 0;
    const int row = tile.first_row + max(first_key + key, 0);
    copy_async(&to.rows[key][column], attention.shared_keys.row(row) + column, valid);
    const bf16* own = attention.keys_values.row(row) + tile.head * mla_expanded_size + column;
#pragma unroll
    for (int at = 0; at < mla_expanded_size; at += run) {
      copy_async(&to.rows[key][mla_shared_key_size + at + column], own + at, valid);
    }
  }
  commit_copies();
}

/// In the order of a stage's columns.
__device__ __forceinline__ void load_queries(std::uint32_t (&to)[query_steps][4],
                                             const expanded_attention& attention,
                                             const query_tile& tile, int query) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = tile.first_token + max(query + 8 * half, tile.first_query);
    const bf16* row = attention.queries.row(token) + tile.head * mla_query_size;
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(row) + lane_in_quad();
#pragma unroll
    for (int step = 0; step < query_steps; ++step) {
      const int column = (16 * step + mla_key_size) % mla_query_size;
      to[step][half] = pairs[column / 2];
      to[step][half + 2] = pairs[column / 2 + quad_size];
    }
  }
}

__device__ __forceinline__ void score(float (&scores)[tile_keys / 2],
                                      const std::uint32_t (&queries)[query_steps][4],
                                      const stage& keys) {
  const int lane = threadIdx.x % warp_size;
#pragma unroll
  for (int step = 0; step < query_steps; ++step) {
#pragma unroll
    for (int key = 0; key < tile_keys; key += 16) {
      std::uint32_t tiles[4];
      load_tiles(tiles, &keys.rows[key + lane % 8 + lane / 16 * 8][16 * step + lane / 8 % 2 * 8]);
      mma(fragment(scores, key / 8), queries[step], tiles[0], tiles[1]);
      mma(fragment(scores, key / 8 + 1), queries[step], tiles[2], tiles[3]);
    }
  }
}

__global__ void __launch_bounds__(block_threads, 1) attend_expanded(expanded_attention attention) {
  extern __shared__ stage stages[];
  await_inputs();
  const query_tile tile = tile_finder().find(attention, blockIdx.x);
  const int query = threadIdx.x / warp_size * 16 + quad_in_warp();
  start_loading(stages[0], attention, tile, tile.first_key(tile_keys));
  std::uint32_t queries[query_steps][4];
  load_queries(queries, attention, tile, query);

  running_softmax softmax;
  float sums[lane_sums] = {};
  for (int key = tile.first_key(tile_keys), at = 0; key < tile.rows; key += tile_keys, at ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (key + tile_keys < tile.rows) {
      start_loading(stages[at ^ 1], attention, tile, key + tile_keys);
    }
    float scores[tile_keys / 2] = {};
    score(scores, queries, stages[at]);
    tile.mask(scores, query, key);
    softmax.weigh(scores);
    softmax.decay(sums);
    std::uint32_t weights[tile_keys / 16][4];
    pack_weights(weights, scores);
    add_weighted_rows<mla_query_size>(sums, weights, stages[at].rows);
  }
  finish(attention, tile, query, softmax, sums);
}

}  // namespace

void cuda_backend::mla_expanded(const mla_expanded_op& op) {
  const int heads = op.queries.columns / mla_query_size;
  int tiles = 0;
  for (const context_block& block : op.blocks.host) {
    TROUPE_ENSURE(block.rows >= (block.causal ? block.tokens : 1));
    tiles += tile_finder::tiles_of(block) * heads;
  }
  if (tiles == 0) {
    return;
  }
  TROUPE_ENSURE(op.partial.stride % 4 == 0);
  const expanded_attention attention{op.out,           op.partial,     op.log_sum,
                                     op.queries,       op.keys_values, op.shared_keys,
                                     op.blocks.device, heads,          tiles};
  if (context_.hopper()) {
    hopper::attend(context_, attention);
  } else {
    launch(context_, attend_expanded, {dim3(tiles), block_threads, 2 * sizeof(stage)}, attention);
  }
}

}  // namespace troupe::kernels::cuda
