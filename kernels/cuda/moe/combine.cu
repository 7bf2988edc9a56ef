// Sums each token's rows of the experts' outputs, in a fixed order.
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/moe/stages.hpp"
#include "troupe/kernels/cuda/octet.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int threads = 96;
/// Up to here latency counts, and beyond it the number of threads that a multiprocessor holds.
constexpr int most_hurried_tokens = 256;

/// The grid is [tokens, parts of a row].
///
/// If `Hurried`, it usually waits for memory once. The picks are behind a gate (launch.cuh), the
/// first product, and so are read early, past the L1 cache.
template <bool Hurried>
__global__ void __launch_bounds__(threads, Hurried ? 8 : 16)
    moe_combine(const __grid_constant__ moe_op op, const __grid_constant__ moe_scratch scratch) {
  constexpr int picks_at_once = Hurried ? 9 : 3;
  const auto read = [](const auto& value) { return Hurried ? __ldcg(&value) : value; };
  allow_next_kernel();
  if constexpr (!Hurried) {
    await_inputs();
  }
  const int active = active_experts(op.weights.shape);
  const int lane = static_cast<int>(threadIdx.x % warp_size);
  const moe_pick& pick = scratch.picks[blockIdx.x * active + min(lane, active - 1)];
  const float weight = read(pick.weight);
  const int row = read(scratch.first_rows[read(pick.expert)]) + read(pick.rank);
  const float shared_weight = read(scratch.shared_weights[blockIdx.x]);
  const int own = static_cast<int>(blockIdx.y * threads + threadIdx.x) * row_alignment;
  const int column = min(own, op.out.columns - row_alignment);
  await_inputs();

  octet sums{};
  const auto add = [&](float factor, const uint4& chunk) {
    sums = combine(sums, load(reinterpret_cast<const bf16*>(&chunk)),
                   [=](float sum, float value) { return sum + factor * value; });
  };
  const auto chunk_of = [&](const bf16* from) {
    return reinterpret_cast<const uint4*>(from + column);
  };
  const uint4 shared = op.shared_out.empty() ? uint4{} : *chunk_of(op.shared_out.row(blockIdx.x));
#pragma unroll 1
  for (int first = 0; first < active; first += picks_at_once) {
    // Beyond the last pick it is that again: a condition would make each load wait for the last.
    uint4 chunks[picks_at_once];
#pragma unroll
    for (int at = 0; at < picks_at_once; ++at) {
      const std::int64_t picked = __shfl_sync(all_lanes, row, min(first + at, active - 1));
      chunks[at] = __ldcs(chunk_of(scratch.outputs + picked * op.out.columns));
    }
#pragma unroll
    for (int at = 0; at < picks_at_once; ++at) {
      const float factor = __shfl_sync(all_lanes, weight, first + at);
      add(first + at < active ? factor : 0, chunks[at]);
    }
  }
  add(shared_weight, shared);
  if (own == column) {
    store(op.out.row(blockIdx.x) + column, sums);
  }
}

}  // namespace

void combine_experts(const context& on, const moe_op& op, const moe_scratch& scratch) {
  const int parts = ceil_div(op.out.columns / row_alignment, threads);
  launch(on, op.in.rows <= most_hurried_tokens ? moe_combine<true> : moe_combine<false>,
         {dim3(op.in.rows, parts), threads}, op, scratch);
}

}  // namespace troupe::kernels::cuda
