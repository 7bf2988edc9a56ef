// From tokens to tiles of rows sorted by expert, and from those rows back to tokens.
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/linear/thin.hpp"
#include "troupe/kernels/cuda/moe/stages.hpp"
#include "troupe/kernels/cuda/moe/top_k.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int pick_warps = 4;
constexpr int plan_threads = 512;
constexpr int combine_threads = 96;

/// Each expert's count of tokens has a cache line of its own, so that atomics run in parallel.
constexpr int count_stride = 32;
static_assert(moe_max_experts * count_stride <= context::counter_count);

/// Rows of logits start at multiples of 16 bytes, as cuBLASLt's fast kernels need.
constexpr int logit_stride(const moe_weights& weights) {
  return round_up(weights.router.rows, 4);
}

/// A block scores `tokens` tokens together, and then a warp picks for each.
__global__ void __launch_bounds__(pick_warps* warp_size)
    moe_pick_experts(const moe_op op, const moe_scratch scratch, int tokens, std::int32_t* counts) {
  extern __shared__ expert_score scores[];
  allow_next_kernel();
  await_inputs();
  const auto& shape = op.weights.shape;
  const int first_token = static_cast<int>(blockIdx.x) * tokens;
  tokens = min(tokens, op.in.rows - first_token);
  const int width = op.weights.router.rows;
  const int stride = logit_stride(op.weights);
  const float* logits = scratch.logits + std::int64_t{first_token} * stride;
#pragma unroll 4
  for (int at = threadIdx.x; at < tokens * stride; at += pick_warps * warp_size) {
    const int row = min(at % stride, width - 1);
    scores[at] = rank_expert(logits[at - at % stride + row], bias_of(row, op.weights), op.weights);
  }
  __syncthreads();

  const int warp = static_cast<int>(threadIdx.x) / warp_size;
  const int slot = static_cast<int>(threadIdx.x) % warp_size;
  if (warp >= tokens) {
    return;
  }
  const int token = first_token + warp;
  const auto [expert, weight] = pick_experts(scores + warp * stride, op.weights);
  if (slot == 0) {
    scratch.shared_weights[token] = shared_weight(scores + warp * stride, op.weights);
  }
  if (slot < active_experts(shape)) {
    const int rank = slot < shape.top_k ? atomicAdd(&counts[expert * count_stride], 1) : token;
    scratch.picks[token * active_experts(shape) + slot] = {expert, rank, weight};
    scratch.tokens[std::int64_t{expert} * op.in.rows + rank] = token;
  }
}

/// Returns the sum of `value` over the block's earlier threads, plus `total`, to which it then adds
/// the sum over all.
__device__ int sum_before(int value, int& total) {
  constexpr int warps = plan_threads / warp_size;
  __shared__ int warp_sums[warps];
  const int lane = static_cast<int>(threadIdx.x) % warp_size;
  const int warp = static_cast<int>(threadIdx.x) / warp_size;
  int through = value;
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const int earlier = __shfl_up_sync(all_lanes, through, distance);
    through += lane >= distance ? earlier : 0;
  }
  if (lane == warp_size - 1) {
    warp_sums[warp] = through;
  }
  __syncthreads();
  const int sum = lane < warps ? warp_sums[lane] : 0;
  const int before = total + __reduce_add_sync(all_lanes, lane < warp ? sum : 0) + through - value;
  total += __reduce_add_sync(all_lanes, sum);
  __syncthreads();
  return before;
}

/// One block cuts each expert's rows into tiles of even height. The shared experts come first, so
/// that the tiles with the most arithmetic are not the last to end.
__global__ void __launch_bounds__(plan_threads)
    moe_plan_tiles(const moe_op op, const moe_scratch scratch, int height, std::int32_t* counts) {
  allow_next_kernel();
  await_inputs();
  const auto& shape = op.weights.shape;
  int all_rows = 0;
  int all_tiles = 0;
  int distinct = 0;
  for (int first = 0; first < all_experts(shape); first += plan_threads) {
    const int place = first + static_cast<int>(threadIdx.x);
    const bool shared = place < shape.shared;
    const bool routed = !shared && place < all_experts(shape);
    const int expert = shared ? shape.routed + place : place - shape.shared;
    int rows = shared ? op.in.rows : 0;
    if (routed) {
      rows = counts[expert * count_stride];
      counts[expert * count_stride] = 0;
    }
    const int tiles = ceil_div(rows, height);
    const int first_row = sum_before(rows, all_rows);
    const int first_tile = sum_before(tiles, all_tiles);
    distinct += __syncthreads_count(routed && rows > 0);
    if (rows > 0) {
      scratch.first_rows[expert] = first_row;
      const int even = round_up(ceil_div(rows, tiles), 8);
      for (int tile = 0, rank = 0; tile < tiles; ++tile, rank += even) {
        scratch.tiles[first_tile + tile] = {expert, rank, first_row + rank, min(even, rows - rank)};
        scratch.finished_parts[first_tile + tile] = 0;
      }
    }
  }
  if (threadIdx.x == 0) {
    *scratch.tile_count = all_tiles;
    *scratch.next_ticket = 0;
    *op.distinct_experts = distinct;
  }
}

/// The grid is [tokens, parts of a row]. Picks are summed in a fixed order.
__global__ void __launch_bounds__(combine_threads)
    moe_combine(const moe_op op, const moe_scratch scratch) {
  allow_next_kernel();
  await_inputs();
  const int active = active_experts(op.weights.shape);
  const int chunks = op.out.columns / row_alignment;
  const int chunk = static_cast<int>(blockIdx.y * combine_threads + threadIdx.x);
  const int lane = static_cast<int>(threadIdx.x) % warp_size;
  const moe_pick pick = scratch.picks[blockIdx.x * active + min(lane, active - 1)];
  const int picked_row = scratch.first_rows[pick.expert] + pick.rank;
  const auto* outputs = reinterpret_cast<const uint4*>(scratch.outputs) + min(chunk, chunks - 1);
  float2 sums[4] = {};
  const auto add = [&](float weight, uint4 loaded) {
    const std::uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      sums[at].x += weight * unpack(pairs[at]).x;
      sums[at].y += weight * unpack(pairs[at]).y;
    }
  };
  if (!op.shared_out.empty()) {
    add(scratch.shared_weights[blockIdx.x],
        reinterpret_cast<const uint4*>(op.shared_out.row(blockIdx.x))[min(chunk, chunks - 1)]);
  }
#pragma unroll 3
  for (int slot = 0; slot < active; ++slot) {
    const std::int64_t row = __shfl_sync(all_lanes, picked_row, slot);
    add(__shfl_sync(all_lanes, pick.weight, slot), __ldcs(outputs + row * chunks));
  }
  if (chunk < chunks) {
    const auto pair = [&](int at) { return pack(sums[at].x, sums[at].y); };
    reinterpret_cast<uint4*>(op.out.row(blockIdx.x))[chunk] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

/// cuBLASLt is slow with an odd number of rows, so it never gets the shared experts' gate.
void compute_logits(const context& on, blas& library, const moe_op& op, float* logits) {
  const auto& router = op.weights.router;
  const matrix<float> out{logits, op.in.rows, router.rows, logit_stride(op.weights)};
  const int in_library = op.in.rows > most_thin_tokens ? op.weights.shape.routed : 0;
  if (in_library > 0) {
    library.multiply(out.column_range(0, in_library), op.in, router.row_range(0, in_library));
  }
  if (const int rest = router.rows - in_library; rest > 0) {
    multiply_thin(on,
                  {out.column_range(in_library, rest), op.in, router.row_range(in_library, rest)});
  }
}

}  // namespace

void route_tokens(const context& on, blas& library, const moe_op& op, const moe_scratch& scratch,
                  std::int32_t height) {
  compute_logits(on, library, op, scratch.logits);

  // While all blocks fit the device at once, latency counts, and each takes a single token.
  const int block_tokens = op.in.rows <= 8 * on.multiprocessors() ? 1 : pick_warps;
  launch(on, moe_pick_experts,
         {dim3(ceil_div(op.in.rows, block_tokens)), pick_warps * warp_size,
          block_tokens * logit_stride(op.weights) * sizeof(expert_score)},
         op, scratch, block_tokens, on.counters());
  launch(on, moe_plan_tiles, {1, plan_threads}, op, scratch, height, on.counters());
}

void combine_experts(const context& on, const moe_op& op, const moe_scratch& scratch) {
  const int parts = ceil_div(op.out.columns / row_alignment, combine_threads);
  launch(on, moe_combine, {dim3(op.in.rows, parts), combine_threads}, op, scratch);
}

}  // namespace troupe::kernels::cuda
