// Packing, quantising and widening whole matrices.
#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/quantized/formats.cuh"
#include "troupe/kernels/cuda/quantized/products.hpp"
#include "troupe/kernels/packer.hpp"

namespace troupe::kernels::cuda {
namespace {

constexpr int warps = 4;
constexpr int threads = warps * warp_size;

template <int Size>
struct lane_team {
  __device__ int size() const { return Size; }
  __device__ int member() const { return lane_index() % Size; }
  __device__ float max(float value) const { return warp_max<Size>(value); }
};

__device__ std::int64_t thread_in_grid() {
  return std::int64_t{blockIdx.x} * threads + threadIdx.x;
}

template <int TeamSize, class Source>
__global__ void __launch_bounds__(threads) write_scales(const packer<Source> work) {
  await_inputs();
  if (const auto index = thread_in_grid() / TeamSize; index < work.blocks()) {
    work.write_scale(index, lane_team<TeamSize>{});
  }
}

template <class Source>
__global__ void __launch_bounds__(threads) write_words(const packer<Source> work) {
  await_inputs();
  if (thread_in_grid() < work.words()) {
    work.write_word(thread_in_grid());
  }
}

template <int TeamSize, class Source>
void run_packer(const context& on, const packer<Source>& work) {
  if (work.blocks() > 0) {
    launch(on, write_scales<TeamSize, Source>,
           {dim3(ceil_div(work.blocks() * TeamSize, threads)), threads}, work);
    launch(on, write_words<Source>, {dim3(ceil_div(work.words(), threads)), threads}, work);
  }
}

/// A warp widens a tile, and turns it into whole rows in shared memory.
template <class Format>
__global__ void __launch_bounds__(threads) widen_tiles(const __grid_constant__ widen_op op) {
  struct alignas(16) warp_memory {
    std::byte values[Format::most_bytes];
    std::byte scales[fp8_format::scale_bytes];
    std::uint32_t pairs[weight_tile_rows][weight_tile_columns / 2 + 4];
  };
  __shared__ warp_memory memories[warps];
  auto& own = memories[threadIdx.x / warp_size];
  const auto index = static_cast<int>(thread_in_grid() / warp_size);
  const int first_row = index / op.from.tiles_across() * weight_tile_rows;
  const int tile = index % op.from.tiles_across();
  await_inputs();
  if (first_row >= op.out.rows) {
    return;
  }
  Format::copy_values(own.values, op.from, first_row, tile);
  if (lane_index() < weight_tile_rows) {
    Format::copy_scales(own.scales, op.from, first_row, tile);
  }
  commit_copies();
  await_copies<0>();
  __syncwarp();
  typename Format::widener widener(own.values, own.scales, op.from);
#pragma unroll
  for (int quarter = 0; quarter < tile_quarters; ++quarter) {
    quarter_tile weights;
    widener.get(quarter, weights);
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      own.pairs[lane_index() / 4 + at % 2 * 8][16 * quarter + at / 2 * 4 + lane_index() % 4] =
          weights[at / 4][at % 4];
    }
  }
  __syncwarp();
  const int chunk = lane_index() % 16;
  const int column = tile * weight_tile_columns + chunk * row_alignment;
#pragma unroll
  for (int pass = 0; pass < weight_tile_rows / 2; ++pass) {
    const int row = 2 * pass + lane_index() / 16;
    if (first_row + row < op.out.rows && column < op.out.columns) {
      *reinterpret_cast<uint4*>(op.out.row(first_row + row) + column) =
          reinterpret_cast<const uint4*>(own.pairs[row])[chunk];
    }
  }
}

}  // namespace

void widen_weights(const context& on, const widen_op& op) {
  const int tiles = ceil_div(op.out.rows, weight_tile_rows) * op.from.tiles_across();
  with_format(op.from, [&]<class Format>(Format) {
    launch(on, widen_tiles<Format>, {dim3(ceil_div(tiles, warps)), threads}, op);
  });
}

void cuda_backend::pack(const pack_op& op) {
  validate(op);
  run_packer<1>(context_, packer(op.to, op.first_row, op.rows, stored_source(op)));
}

void cuda_backend::quantize(const quantize_op& op) {
  validate(op);
  run_packer<warp_size>(context_, packer(op.to, op.first_row, op.from.rows, rounding_source(op)));
}

void cuda_backend::widen(const widen_op& op) {
  if (!op.out.empty()) {
    widen_weights(context_, op);
  }
}

}  // namespace troupe::kernels::cuda
