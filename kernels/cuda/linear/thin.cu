// A block computes 16 outputs of 16 tokens. Its warps split the inputs, and load both operands
// straight into registers, so that a router's product waits for memory only once.
#include "troupe/kernels/cuda/launch.cuh"
#include "troupe/kernels/cuda/linear/thin.hpp"
#include "troupe/kernels/cuda/warp.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * warp_size;
constexpr int tile_size = 16;
/// A quad loads 32 adjacent inputs. Terms may be summed in any order, so a lane feeds `mma` its
/// eight as they lie.
constexpr int pass_inputs = warps * 4 * row_alignment;
constexpr int passes = 5;

/// A lane's share of one operand's 16 rows. Beyond the last row it is that row again.
struct lane_chunks {
  uint4 of[passes][2];

  __device__ lane_chunks(matrix<const bf16> from, int first_row, int first_column) {
    const int lane = static_cast<int>(threadIdx.x) % warp_size;
    first_column += (static_cast<int>(threadIdx.x) / warp_size * 4 + lane % 4) * row_alignment;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bf16* const row = from.row(min(first_row + 8 * half + lane / 4, from.rows - 1));
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        const int column = first_column + pass * pass_inputs;
        of[pass][half] =
            column < from.columns ? __ldcg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
      }
    }
  }
};

/// The grid is [outputs, tokens].
template <class Out>
__global__ void __launch_bounds__(threads)
    thin_product(matrix<Out> out, matrix<const bf16> in, matrix<const bf16> weight) {
  __shared__ float of_warp[warps][tile_size][tile_size + 1];
  allow_next_kernel();
  const int first_output = static_cast<int>(blockIdx.x) * tile_size;
  const int first_token = static_cast<int>(blockIdx.y) * tile_size;
  float sums[2][4] = {};
#pragma unroll 1
  for (int first = 0; first < in.columns; first += passes * pass_inputs) {
    const lane_chunks weights(weight, first_output, first);
    await_inputs();
    const lane_chunks inputs(in, first_token, first);
#pragma unroll
    for (int at = 0; at < 2 * passes; ++at) {
      const auto& [upper, lower] = weights.of[at / 2];
      const uint4& tokens = inputs.of[at / 2][at % 2];
      mma(sums[at % 2], {upper.x, lower.x, upper.y, lower.y}, tokens.x, tokens.y);
      mma(sums[at % 2], {upper.z, lower.z, upper.w, lower.w}, tokens.z, tokens.w);
    }
  }
  const int lane = static_cast<int>(threadIdx.x) % warp_size;
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    of_warp[threadIdx.x / warp_size][at / 4 * 8 + lane % 4 * 2 + at % 2]
           [at / 2 % 2 * 8 + lane / 4] = sums[at / 4][at % 4];
  }
  __syncthreads();
  const int token = static_cast<int>(threadIdx.x) / tile_size;
  const int output = static_cast<int>(threadIdx.x) % tile_size;
  if (token < min(+tile_size, out.rows - first_token) && first_output + output < out.columns) {
    float total = 0;
#pragma unroll
    for (const auto& part : of_warp) {
      total += part[token][output];
    }
    store_as(out.row(first_token + token)[first_output + output], total);
  }
}

template <class Out>
void launch_thin(const context& on, const linear_op<Out>& op) {
  const dim3 blocks(ceil_div(op.out.columns, tile_size), ceil_div(op.out.rows, tile_size));
  launch(on, thin_product<Out>, {blocks, threads}, op.out, op.in, op.weight.as_bf16());
}

}  // namespace

void multiply_thin(const context& on, const linear_op<float>& op) {
  launch_thin(on, op);
}

void multiply_thin(const context& on, const linear_op<bf16>& op) {
  launch_thin(on, op);
}

}  // namespace troupe::kernels::cuda
