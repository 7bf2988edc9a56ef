// Attention over a sliding window. A block takes a strip of queries (pieces.cuh) and all of their
// keys, from the ring or from the step's own rows. A window is short, so no strip is cut.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/gqa/flash.cuh"
#include "troupe/kernels/cuda/gqa/pieces.cuh"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/rings.hpp"

namespace troupe::kernels::cuda {
namespace gqa {
namespace {

/// Consecutive rows of one sequence.
struct token_run {
  recent_rows rows;
  int first_token;
  int tokens;
};

__device__ token_run run_of_block(const window_op<decode_tables>& op) {
  const int token = static_cast<int>(blockIdx.x);
  return {{op.rings, op.keys_and_values(), op.tables, token}, token, 1};
}

__device__ token_run run_of_block(const window_op<chain_tables>& op) {
  const int index = static_cast<int>(blockIdx.x);
  const token_chain chain = op.tables.chains.device[index];
  return {{op.rings, op.keys_and_values(), op.tables, index}, chain.first_token, chain.tokens};
}

__device__ token_run run_of_block(const window_op<prefill_tables>& op) {
  const state_chunk chunk = op.tables.chunks.device[blockIdx.x];
  return {{op.rings, op.keys_and_values(), op.tables, op.tables.sequences.device[chunk.sequence]},
          chunk.first_token,
          chunk.tokens};
}

/// Keys are counted by position.
struct window_keys {
  recent_rows rows;
  int column;  ///< Of the key head.
  int value_offset;
  int first;
  int end;
  int seen_ends[2];  ///< Of this quad's queries.

  __device__ auto rows_from(int key) const {
    return [this, key](int row) { return rows.at(min(key + row, end - 1)) + column; };
  }

  template <int Size>
  __device__ __forceinline__ void hide(float (&scores)[Size], int key) const {
    const int ends[2] = {seen_ends[0] - key, seen_ends[1] - key};
    hide_outside(scores, {ends[0] - rows.rings.length, ends[1] - rows.rings.length}, ends);
  }
};

/// Blocks are [runs, key heads, strips]. A decoding token's own row takes the place in the ring of
/// one that it does not see, so it can be filed at once.
template <class Block, class Tables>
__global__ void __launch_bounds__(Block::threads)
    attend_window(const __grid_constant__ window_op<Tables> op, float to_exponent) {
  allow_next_kernel();
  const token_run run = run_of_block(op);
  const int size = op.shape.head_size, group = op.shape.group();
  const int first_query = static_cast<int>(blockIdx.z) * Block::strip_queries;
  const int queries = min(run.tokens * group - first_query, +Block::strip_queries);
  if (queries <= 0) {
    return;  // The run's first strip waits for the earlier kernels.
  }
  const auto index_of = [&](int query) { return first_query + min(query, queries - 1); };
  const auto token_of = [&](int query) { return run.first_token + index_of(query) / group; };
  const auto head_of = [&](int query) { return blockIdx.y * group + index_of(query) % group; };
  const auto end_of = [&](int query) { return op.tables.positions[token_of(query)] + 1; };
  const int own = Block::own_query();
  const window_keys keys{.rows = run.rows,
                         .column = static_cast<int>(blockIdx.y) * size,
                         .value_offset = op.shape.key_heads * size,
                         .first = max(end_of(0) - op.rings.length, 0),
                         .end = end_of(queries - 1),
                         .seen_ends = {end_of(own), end_of(own + 8)}};
  Block block;
  if (op.scoring.sinks != nullptr) {
    block.softmax.start_with_sinks(op.scoring.sinks[head_of(own)],
                                   op.scoring.sinks[head_of(own + 8)]);
  }
  await_inputs();

  block.run(
      dynamic_shared<typename Block::ring>(), keys,
      [&](int query) { return op.qkv.row(token_of(query)) + head_of(query) * size; }, to_exponent);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = own + 8 * half;
    store_half(op.out.row(token_of(query)) + head_of(query) * size, block.sums, half,
               op.scoring.out_scale * inverse_total(block.softmax.total(half)), query < queries);
  }
  if constexpr (std::is_same_v<Tables, decode_tables>) {
    for (int at = threadIdx.x * row_alignment; blockIdx.z == 0 && at < 2 * size;
         at += Block::threads * row_alignment) {
      const int column = keys.column + at / size * keys.value_offset + at % size;
      *reinterpret_cast<uint4*>(op.rings.row(run.rows.state, run.rows.start) + column) =
          *reinterpret_cast<const uint4*>(run.rows.fresh.data + column);
    }
  }
}

template <class Block, class Tables>
void launch_window(const context& on, const window_op<Tables>& op, int runs, int most_tokens) {
  const dim3 blocks(runs, op.shape.key_heads,
                    ceil_div(most_tokens * op.shape.group(), Block::strip_queries));
  launch(on, attend_window<Block, Tables>, {blocks, Block::threads, sizeof(typename Block::ring)},
         op, log2_e * op.scoring.of_products(op.shape.head_size));
}

/// With narrow heads, a window of 128 tokens is all under way at once.
template <int HeadSize>
using few_tokens_block = flash_block<HeadSize, 1, 4096 / HeadSize, 3>;

}  // namespace
}  // namespace gqa

void cuda_backend::window_decode(const window_op<decode_tables>& op) {
  if (!op.out.empty()) {
    gqa::for_head_size(op.shape.head_size, [&](auto size) {
      using block = gqa::few_tokens_block<decltype(size)::value>;
      gqa::launch_window<block>(context_, op, op.out.rows, 1);
    });
  }
}

void cuda_backend::window_chains(const window_op<chain_tables>& op) {
  if (op.tables.chains.empty()) {
    return;
  }
  if (op.tables.folds()) {
    keep_rows(context_, op.rings, op.keys_and_values(), op.tables);
    return;
  }
  gqa::for_head_size(op.shape.head_size, [&](auto size) {
    using block = gqa::few_tokens_block<decltype(size)::value>;
    gqa::launch_window<block>(context_, op, op.tables.chains.size(), max_chain_tokens);
  });
}

void cuda_backend::window_prefill(const window_op<prefill_tables>& op) {
  if (!op.out.empty()) {
    gqa::for_head_size(op.shape.head_size, [&](auto size) {
      using block = gqa::flash_block<decltype(size)::value, 8, 32, 2>;
      gqa::launch_window<block>(context_, op, op.tables.chunks.size(), state_chunk_tokens);
    });
    keep_rows(context_, op.rings, op.keys_and_values(), op.tables);
  }
}

}  // namespace troupe::kernels::cuda
