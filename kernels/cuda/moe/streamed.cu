// The experts' two products for tiles of a few tokens, whose time is that of reading the weights.
//
// A block takes 32 rows of one tile's expert, so the grids are [parts of the rows, tiles]. Blocks
// are small and end soon. The second product's start in the room that the first one's leave, and
// load their weights while it ends.
#include "troupe/kernels/cuda/moe/first_product.cuh"
#include "troupe/kernels/cuda/moe/shared_experts.cuh"
#include "troupe/kernels/cuda/moe/stages.hpp"

namespace troupe::kernels::cuda {
namespace {

/// Has no rows if the batch needs fewer tiles. The L1 cache may still hold earlier ones.
__device__ moe_tile own_tile(const moe_scratch& scratch) {
  const int count = __ldcg(scratch.tile_count);
  const auto fields = __ldcg(reinterpret_cast<const int4*>(scratch.tiles) + blockIdx.y);
  return {fields.x, fields.y, fields.z, static_cast<int>(blockIdx.y) < count ? fields.w : 0};
}

/// A gate (launch.cuh).
template <class Stream>
__global__ void __launch_bounds__(Stream::needs.most_threads(), Stream::needs.least_blocks)
    stream_gate_up(const __grid_constant__ moe_op op, const __grid_constant__ moe_scratch scratch) {
  prefetch_shared_experts(op.weights);
  await_inputs();
  allow_next_kernel();
  const moe_tile tile = own_tile(scratch);
  if (tile.rows > 0) {
    const int inner = op.weights.shape.inner;
    const std::int32_t* const tokens = scratch.tokens + tile.expert * op.in.rows + tile.first_rank;
    stream_activations<Stream>(
        {scratch.activations + tile.first_row * inner, tile.rows, inner, inner}, op.weights,
        tile.expert, [&](int token) { return op.in.row(tokens[token]); });
  }
}

/// The tiles are behind a gate, so a block loads its weights before the activations exist. The
/// first tile's blocks always wait, so those without a tile need not.
template <class Stream>
__global__ void __launch_bounds__(Stream::needs.most_threads(), Stream::needs.least_blocks)
    stream_down(const __grid_constant__ moe_op op, const __grid_constant__ moe_scratch scratch) {
  const auto& weights = op.weights;
  const auto& shape = weights.shape;
  allow_next_kernel();
  const moe_tile tile = own_tile(scratch);
  if (tile.rows == 0) {
    return;
  }
  const int first = static_cast<int>(blockIdx.x) * Stream::rows;
  const int first_row = tile.expert * shape.hidden + first;
  Stream stream(weights.down, along_rows(weights.down), {first_row});
  stream.set_inputs(tile.rows, [&](int token) {
    return scratch.activations + (tile.first_row + token) * shape.inner;
  });
  await_inputs();
  stream.multiply();
  Stream::for_each_output(tile.rows, shape.hidden - first, [&](int token, int row) {
    scratch.outputs[(tile.first_row + token) * shape.hidden + first + row] =
        narrow(Stream::total(token, row) + bias_at(weights.down_bias, first_row + row));
  });
}

/// A warp's set-up costs about as much as one step, so each gets four or more, unless the device
/// would have too few warps.
int warps_for(const context& on, const weight_matrix& weight, dim3 blocks) {
  const int steps = weight.tiles_across();
  const int filling = ceil_div<int>(16 * on.multiprocessors(), blocks.x * blocks.y);
  return std::clamp(std::max(steps / 4, filling), 1, std::min(steps, 4));
}

template <class Stream>
void launch_products(const context& on, const moe_op& op, const moe_scratch& scratch) {
  const auto& weights = op.weights;
  const int tiles = most_moe_tiles(weights.shape, op.in.rows, Stream::tokens);
  const dim3 first(first_product_parts(weights), tiles);
  const dim3 second(ceil_div(weights.shape.hidden, Stream::rows), tiles);
  launch(on, stream_gate_up<Stream>,
         Stream::needs.shape(first, warps_for(on, weights.gate_up, first)), op, scratch);
  launch(on, stream_down<Stream>, Stream::needs.shape(second, warps_for(on, weights.down, second)),
         op, scratch);
}

}  // namespace

void stream_experts(const context& on, const moe_op& op, const moe_scratch& scratch,
                    std::int32_t height) {
  with_any_expert_format(op.weights.down, [&]<class Format>(Format) {
    if (height == 2) {
      launch_products<weight_stream<Format, 2, 2>>(on, op, scratch);
    } else {
      launch_products<weight_stream<Format, 4, 2>>(on, op, scratch);
    }
  });
}

}  // namespace troupe::kernels::cuda
