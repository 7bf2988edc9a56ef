// From tokens to tiles of rows sorted by expert, and from those rows back to tokens.
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/linear/thin.hpp"
#include "troupe/kernels/cuda/moe/stages.hpp"
#include "troupe/kernels/cuda/moe/top_k.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int most_block_tokens = 16;
constexpr int pick_warps = 4;
constexpr int plan_threads = 512;

/// Each expert's count of tokens has a cache line of its own, so that atomics run in parallel.
constexpr int count_stride = 32;
static_assert(moe_max_experts * count_stride <= context::counter_count);

/// Rows of logits start at multiples of 16 bytes, as cuBLASLt's fast kernels need.
constexpr int logit_stride(const moe_weights& weights) {
  return round_up(weights.router.rows, 4);
}

/// Files lane `slot`'s pick of a token, which has that `rank` among its expert's. All lanes call
/// it.
template <class Picker>
__device__ void file_pick(const moe_op& op, const moe_scratch& scratch, int token, int slot,
                          const Picker& picker, int rank) {
  const int active = active_experts(op.weights.shape);
  const float weight = picker.weight();
  if (slot < active) {
    scratch.picks[token * active + slot] = {picker.expert(), rank, weight};
    scratch.tokens[std::int64_t{picker.expert()} * op.in.rows + rank] = token;
  }
  if (slot == 0) {
    scratch.shared_weights[token] = picker.shared_weight();
  }
}

/// Cuts an expert's rows into `tiles` tiles of `height` rows, of which the last may have fewer.
__device__ void file_tiles(const moe_scratch& scratch, int expert, int rows, int first_row,
                           int first_tile, int tiles, int height) {
  scratch.first_rows[expert] = first_row;
#pragma unroll 1
  for (int tile = 0, rank = 0; tile < tiles; ++tile, rank += height) {
    scratch.tiles[first_tile + tile] = {expert, rank, first_row + rank, min(height, rows - rank)};
    scratch.finished_parts[first_tile + tile] = 0;
  }
}

__device__ void file_totals(const moe_op& op, const moe_scratch& scratch, int tiles, int distinct) {
  *scratch.tile_count = tiles;
  *scratch.next_ticket = 0;
  *op.distinct_experts = distinct;
}

/// One block picks and plans for a few tokens, with a warp for each. An expert's first pick takes
/// its rows and tiles. The shared experts come first, and the others in any order.
__global__ void __launch_bounds__(most_block_tokens* warp_size, 1)
    moe_route_in_block(const __grid_constant__ moe_op op,
                       const __grid_constant__ moe_scratch scratch, int height) {
  __shared__ int counts[small_picker::most_experts];
  __shared__ int all_rows, all_tiles;
  allow_next_kernel();
  const auto& shape = op.weights.shape;
  const int token = static_cast<int>(threadIdx.x / warp_size);
  const int slot = static_cast<int>(threadIdx.x % warp_size);
  small_picker picker(op.weights);
#pragma unroll 1
  for (int expert = threadIdx.x; expert < shape.routed; expert += blockDim.x) {
    counts[expert] = 0;
  }
  if (threadIdx.x == 0) {
    all_rows = shape.shared * op.in.rows;
    all_tiles = shape.shared * ceil_div(op.in.rows, height);
  }
  __syncthreads();
  await_inputs();
  picker.pick(scratch.logits + token * logit_stride(op.weights),
              (&dynamic_shared<small_picker::workspace>())[token]);
  const bool routed = slot < shape.top_k;
  const int expert = picker.expert();
  const int rank = routed ? atomicAdd(&counts[expert], 1) : token;
  file_pick(op, scratch, token, slot, picker, rank);
  const int distinct = __syncthreads_count(routed && rank == 0);
  if (slot < active_experts(shape) && rank == 0) {
    const int rows = routed ? counts[expert] : op.in.rows;
    const int place = slot - shape.top_k;
    const int tiles = rows <= height ? 1 : ceil_div(rows, height);
    file_tiles(scratch, expert, rows, routed ? atomicAdd(&all_rows, rows) : place * rows,
               routed ? atomicAdd(&all_tiles, tiles) : place * tiles, tiles, height);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    file_totals(op, scratch, all_tiles, distinct);
  }
}

/// A warp takes a token.
template <class Picker>
__global__ void __launch_bounds__(pick_warps* warp_size, 4)
    moe_pick_experts(const __grid_constant__ moe_op op, const __grid_constant__ moe_scratch scratch,
                     std::int32_t* counts) {
  allow_next_kernel();
  __shared__ typename Picker::workspace of_warp[pick_warps];
  Picker picker(op.weights);
  await_inputs();
  const auto& shape = op.weights.shape;
  const int token = static_cast<int>(blockIdx.x * pick_warps + threadIdx.x / warp_size);
  const int slot = static_cast<int>(threadIdx.x % warp_size);
  if (token >= op.in.rows) {
    return;
  }
  picker.pick(scratch.logits + std::int64_t{token} * logit_stride(op.weights),
              of_warp[threadIdx.x / warp_size]);
  file_pick(op, scratch, token, slot, picker,
            slot < shape.top_k ? atomicAdd(&counts[picker.expert() * count_stride], 1) : token);
}

/// Returns the sum of `value` over the block's earlier threads, plus `total`, to which it then adds
/// the sum over all.
__device__ int sum_before(int value, int& total) {
  constexpr int warps = plan_threads / warp_size;
  __shared__ int warp_sums[warps];
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  const int warp = static_cast<int>(threadIdx.x / warp_size);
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

/// One block gives each expert its rows, and tiles of even height. The shared experts come first,
/// so that the tiles with the most arithmetic are not the last to end.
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
      file_tiles(scratch, expert, rows, first_row, first_tile, tiles,
                 min(round_up(ceil_div(rows, tiles), 8), height));
    }
  }
  if (threadIdx.x == 0) {
    file_totals(op, scratch, all_tiles, distinct);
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
  const bool is_small = op.weights.shape.routed <= small_picker::most_experts;
  if (is_small && op.in.rows <= most_block_tokens) {
    launch(on, moe_route_in_block,
           {1, dim3(op.in.rows * warp_size), op.in.rows * sizeof(small_picker::workspace)}, op,
           scratch, height);
    return;
  }
  launch(on, is_small ? moe_pick_experts<small_picker> : moe_pick_experts<large_picker>,
         {dim3(ceil_div(op.in.rows, pick_warps)), pick_warps * warp_size}, op, scratch,
         on.counters());
  launch(on, moe_plan_tiles, {1, plan_threads}, op, scratch, height, on.counters());
}

}  // namespace troupe::kernels::cuda
