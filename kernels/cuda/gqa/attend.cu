// Grouped-query attention: choose a kernel, plan its pieces, and merge their parts.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/gqa/pieces.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda {
namespace gqa {
namespace {

constexpr int merge_warps = 4;
constexpr int merge_blocks_per_multiprocessor = 8;
/// Eight lanes read a band of this many channels of one query from one part.
constexpr int band_channels = 32;
constexpr int band_lanes = band_channels / 4;
constexpr int loads_in_flight = 8;

/// Four channels of a weighted mean. The weights are 2^log_sum, relative to the highest so far.
struct running_mean {
  float top = lowest_top;
  float total = 0;
  float4 sums{};

  __device__ void add(float other_top, float other_total, float4 other) {
    const float raised = fmaxf(top, other_top);
    const float kept = fast_exp2(top - raised), added = fast_exp2(other_top - raised);
    top = raised;
    total = kept * total + added * other_total;
    sums = {kept * sums.x + added * other.x, kept * sums.y + added * other.y,
            kept * sums.z + added * other.z, kept * sums.w + added * other.w};
  }

  __device__ void add_lane(int distance) {
    const auto of_lane = [&](float value) { return __shfl_xor_sync(all_lanes, value, distance); };
    add(of_lane(top), of_lane(total),
        {of_lane(sums.x), of_lane(sums.y), of_lane(sums.z), of_lane(sums.w)});
  }
};

/// The work of `Lanes` lanes, which read from `Lanes / 8` parts at once.
template <int Lanes>
__device__ void merge_band(const attention_plan& plan, const piece& strip, int query, int band) {
  constexpr int parts_at_once = Lanes / band_lanes;
  const int lane = threadIdx.x % Lanes;
  const int channel = band * band_channels + lane % band_lanes * 4;
  const uint2 gates =
      plan.op.is_gated()
          ? *reinterpret_cast<const uint2*>(strip.head_in(plan.op.gates, plan, query) + channel)
          : uint2{};
  running_mean merged;
  for (int first = 0; first < strip.siblings; first += loads_in_flight * parts_at_once) {
    float log_sums[loads_in_flight];
    float4 means[loads_in_flight];
#pragma unroll
    for (int at = 0; at < loads_in_flight; ++at) {
      const int sibling = first + at * parts_at_once + lane / band_lanes;
      const std::int64_t row = strip.part_row(plan, sibling, query);
      const float* const mean = plan.means + row * plan.op.shape.head_size + channel;
      log_sums[at] = sibling < strip.siblings ? plan.log_sums[row] : hidden_score;
      means[at] = sibling < strip.siblings ? *reinterpret_cast<const float4*>(mean) : float4{};
    }
#pragma unroll
    for (int at = 0; at < loads_in_flight; ++at) {
      merged.add(log_sums[at], 1, means[at]);
    }
  }
#pragma unroll
  for (int distance = band_lanes; distance < Lanes; distance *= 2) {
    merged.add_lane(distance);
  }

  const float factor = inverse_total(merged.total);
  const auto gated = [&](float low, float high, std::uint32_t logits) {
    const float2 gate = plan.op.is_gated()
                            ? float2{sigmoid(unpack(logits).x), sigmoid(unpack(logits).y)}
                            : float2{1, 1};
    return pack(low * factor * gate.x, high * factor * gate.y);
  };
  if (lane < band_lanes) {
    *reinterpret_cast<uint2*>(strip.head_in(plan.op.out, plan, query) + channel) = {
        gated(merged.sums.x, merged.sums.y, gates.x), gated(merged.sums.z, merged.sums.w, gates.y)};
  }
}

template <int Lanes>
__device__ void merge_strip(const attention_plan& plan, const piece& strip) {
  const int bands = plan.op.shape.head_size / band_channels;
  for (int item = (blockIdx.y * blockDim.x + threadIdx.x) / Lanes; item < strip.queries * bands;
       item += gridDim.y * blockDim.x / Lanes) {
    merge_band<Lanes>(plan, strip, item / bands, item % bands);
  }
}

/// Blocks are [strips * key heads, any number]. Those of a strip in one piece leave at once, but
/// for the first, whose wait keeps the launch from ending before the earlier ones.
__global__ void __launch_bounds__(merge_warps* warp_size)
    merge_parts(const __grid_constant__ attention_plan plan) {
  allow_next_kernel();
  piece strip;
  const bool has_parts = piece_finder(plan).find<counting::strips>(strip) && strip.siblings > 1;
  if (has_parts || blockIdx.x + blockIdx.y == 0) {
    await_inputs();
  }
  if (has_parts && strip.siblings <= loads_in_flight) {
    merge_strip<band_lanes>(plan, strip);
  } else if (has_parts) {
    merge_strip<warp_size>(plan, strip);
  }
}

attention_kernel prefill_kernel(const context& on, int head_size) {
  return on.hopper() ? hopper_prefill_kernel(on, head_size)
                     : portable_prefill_kernel(on, head_size);
}

/// Fills in all that depends only on the shape.
attention_plan lay_out(scratch_layout& scratch, const gqa_shape& shape, const piece_sizes& sizes) {
  const int most_parts = std::max(sizes.resident_blocks / shape.key_heads, 1);
  const std::int64_t rows = std::int64_t{most_parts} * shape.key_heads * sizes.strip_queries;
  return {.group = shape.group(),
          .sizes = sizes,
          .most_parts = most_parts,
          .means = scratch.take<float>(rows * shape.head_size),
          .log_sums = scratch.take<float>(rows)};
}

}  // namespace
}  // namespace gqa

void cuda_backend::reserve_gqa(const gqa_shape& shape) {
  for (const auto choose : {gqa::decode_kernel, gqa::prefill_kernel}) {
    scratch_layout measure;
    gqa::lay_out(measure, shape, choose(context_, shape.head_size).sizes);
    context_.reserve_scratch(measure.bytes());
  }
}

void cuda_backend::gqa_attend(const gqa_attend_op& op) {
  using namespace gqa;
  if (op.out.empty()) {
    return;
  }
  int most_tokens = 0;
  for (const paged_sequence& sequence : op.sequences.host) {
    most_tokens = std::max(most_tokens, sequence.tokens);
  }
  TROUPE_ENSURE(most_tokens == 1 || op.scoring.first_key == 0);
  const int most_queries = most_tokens * op.shape.group();
  auto kernel = decode_kernel(context_, op.shape.head_size);
  if (most_tokens > 1 && most_queries > kernel.sizes.strip_queries) {
    kernel = prefill_kernel(context_, op.shape.head_size);
  }

  auto scratch = context_.scratch();
  auto plan = lay_out(scratch, op.shape, kernel.sizes);
  plan.op = op;
  plan.to_exponent = log2_e * op.scoring.of_products(op.shape.head_size);
  plan.sequences = op.sequences.size();
  for (const paged_sequence& sequence : op.sequences.host) {
    plan.strips += ceil_div(sequence.tokens * plan.group, kernel.sizes.strip_queries);
  }
  kernel.run(context_, plan);

  const int across = plan.strips * op.shape.key_heads;
  const int bands =
      std::min(most_queries, kernel.sizes.strip_queries) * op.shape.head_size / band_channels;
  const int fitting = merge_blocks_per_multiprocessor * context_.multiprocessors() / across;
  const dim3 blocks(across, std::clamp(fitting, 1, ceil_div(bands, merge_warps)));
  launch(context_, merge_parts, {blocks, merge_warps * warp_size}, plan);
}

}  // namespace troupe::kernels::cuda
