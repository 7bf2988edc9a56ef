// The mixture of experts for one token, where every launch counts: the router's product, and the
// experts' two. Each block of the first picks for itself, and the second sums over the experts.
#include "troupe/kernels/cuda/linear/thin.hpp"
#include "troupe/kernels/cuda/moe/first_product.cuh"
#include "troupe/kernels/cuda/moe/shared_experts.cuh"
#include "troupe/kernels/cuda/moe/stages.hpp"
#include "troupe/kernels/cuda/moe/top_k.cuh"

namespace troupe::kernels::cuda {
namespace {

/// By one warp, for the second product.
__device__ void file_picks(const moe_op& op, const moe_scratch& scratch,
                           const small_picker& picker) {
  const float weight = picker.weight();
  if (lane_index() < active_experts(op.weights.shape)) {
    scratch.picks[lane_index()] = {.expert = picker.expert(), .weight = weight};
  }
  if (lane_index() == 0) {
    *scratch.shared_weights = picker.shared_weight();
    *op.distinct_experts = op.weights.shape.top_k;
  }
  release_writes();
}

/// The grid is [parts of the rows and one more, picks]. The first of the spare blocks files the
/// picks. It never allows the next kernel, which can therefore read them at its start.
template <class Stream>
__global__ void __launch_bounds__(Stream::needs.most_threads(), Stream::needs.least_blocks)
    lone_gate_up(const __grid_constant__ moe_op op, const __grid_constant__ moe_scratch scratch) {
  __shared__ int expert;
  const int slot = static_cast<int>(blockIdx.y);
  const bool is_spare = blockIdx.x == gridDim.x - 1;
  prefetch_shared_experts(op.weights);
  if (threadIdx.x < warp_size && (!is_spare || slot == 0)) {
    small_picker picker(op.weights);
    await_inputs();
    picker.pick(scratch.logits, dynamic_shared<small_picker::workspace>());
    if (is_spare) {
      file_picks(op, scratch, picker);
    } else if (lane_index() == slot) {
      expert = picker.expert();
    }
  }
  if (is_spare) {
    return;
  }
  await_inputs();
  __syncthreads();
  if (op.weights.down.is_quantized()) {
    allow_next_kernel();  // Its weights are few, and it is better off with all of them loaded.
  }
  const int inner = op.weights.shape.inner;
  stream_activations<Stream>({scratch.activations + slot * inner, 1, inner, inner}, op.weights,
                             expert, [&](int /*token*/) { return op.in.data; });
}

/// The steps of one output's sum: along the same rows of one pick after the other.
struct across_picks {
  int steps;
  int tiles;
  std::uint32_t reciprocal;
  int inner;
  int lane_shift;  ///< To the rows of pick l, in lane l.
  float lane_weight;

  __device__ across_picks(const moe_weights& weights, const moe_pick& lane_pick)
      : steps(active_experts(weights.shape) * weights.down.tiles_across()),
        tiles(weights.down.tiles_across()),
        reciprocal(ceil_div(1U << 31U, tiles)),
        inner(weights.shape.inner),
        lane_shift(lane_pick.expert * weights.shape.hidden),
        lane_weight(lane_pick.weight) {}

  __device__ stream_step operator[](int index) const {
    const int slot = static_cast<int>(__umulhi(2 * index, reciprocal));
    return {index - slot * tiles, __shfl_sync(all_lanes, lane_shift, slot), slot * inner,
            __shfl_sync(all_lanes, lane_weight, slot)};
  }
};

/// What the biases of the picks, one in each lane, add to `output`. All lanes call it.
__device__ float down_bias_of(const moe_weights& weights, const moe_pick& pick, int output) {
  float sum = 0;
#pragma unroll 4
  for (int slot = 0; slot < active_experts(weights.shape); ++slot) {
    const int row = __shfl_sync(all_lanes, pick.expert, slot) * weights.shape.hidden + output;
    sum += __shfl_sync(all_lanes, pick.weight, slot) * weights.down_bias[row];
  }
  return sum;
}

/// A block takes `height` outputs, and loads its weights before the activations exist.
template <class Stream>
__global__ void __launch_bounds__(Stream::needs.most_threads(), Stream::needs.least_blocks)
    lone_down(const __grid_constant__ moe_op op, const __grid_constant__ moe_scratch scratch,
              int height) {
  const auto& weights = op.weights;
  const moe_pick* const filed =
      scratch.picks + min(lane_index(), active_experts(weights.shape) - 1);
  const moe_pick pick{.expert = __ldcg(&filed->expert), .weight = __ldcg(&filed->weight)};
  const float shared_weight = __ldcg(scratch.shared_weights);
  const int first = static_cast<int>(blockIdx.x) * height;
  const int output = min(first + lane_index(), weights.shape.hidden - 1);
  Stream stream(weights.down, across_picks(weights, pick), {.first = first, .height = height});
  stream.set_inputs(1, [&](int /*token*/) { return scratch.activations; });
  const bool adds_bias = threadIdx.x < warp_size && weights.down_bias != nullptr;
  const float bias = adds_bias ? down_bias_of(weights, pick, output) : 0;
  await_inputs();
  allow_next_kernel();
  const bf16 shared = op.shared_out.empty() ? bf16{} : op.shared_out.data[output];
  stream.multiply();
  Stream::for_each_output(1, min(height, weights.shape.hidden - first), [&](int token, int row) {
    op.out.data[output] = narrow(Stream::total(token, row) + bias + shared_weight * widen(shared));
  });
}

/// Where only some multiprocessors would get a second strip, lower ones give two to each.
int strip_height(const context& on, const weight_matrix& weight, int outputs) {
  const bool is_uneven = ceil_div(outputs, weight_tile_rows * on.multiprocessors()) == 2;
  return is_uneven && !weight.is_quantized() ? ceil_div(outputs, 2 * on.multiprocessors())
                                             : weight_tile_rows;
}

}  // namespace

bool is_lone_token(const moe_op& op) {
  return op.in.rows == 1 && op.weights.shape.routed <= small_picker::most_experts;
}

void run_lone_token(const context& on, const moe_op& op, const moe_scratch& scratch) {
  const auto& weights = op.weights;
  const int width = weights.router.rows;
  multiply_thin(on, {matrix<float>{scratch.logits, 1, width, width}, op.in, weights.router});
  with_any_expert_format(weights.down, [&]<class Format>(Format) {
    using first = weight_stream<Format, 2, 2>;
    using second = weight_stream<Format, 2, 1, across_picks>;
    static_assert(first::needs.warp_bytes >= sizeof(small_picker::workspace));
    const int active = active_experts(weights.shape);
    const dim3 parts(first_product_parts(weights) + 1, active);
    launch(on, lone_gate_up<first>,
           fullest_shape(on, first::needs, parts, weights.gate_up.tiles_across()), op, scratch);
    const int height = strip_height(on, weights.down, weights.shape.hidden);
    const dim3 strips(ceil_div(weights.shape.hidden, height));
    launch(on, lone_down<second>,
           fullest_shape(on, second::needs, strips, active * weights.down.tiles_across()), op,
           scratch, height);
  });
}

}  // namespace troupe::kernels::cuda
