#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/moe/stages.hpp"
#include "troupe/kernels/cuda/quantized/products.hpp"

namespace troupe::kernels::cuda {
namespace {

moe_scratch lay_out(scratch_layout& layout, const moe_shape& shape, std::int32_t tokens) {
  const auto rows = std::int64_t{tokens} * active_experts(shape);
  const auto tiles = most_moe_tiles(shape, tokens, 2);
  return {
      .logits = layout.take<float>(std::int64_t{tokens} * round_up(shape.routed + 1, 4)),
      .picks = layout.take<moe_pick>(rows),
      .shared_weights = layout.take<float>(tokens),
      .tokens = layout.take<std::int32_t>(std::int64_t{tokens} * all_experts(shape)),
      .first_rows = layout.take<std::int32_t>(all_experts(shape)),
      .tiles = layout.take<moe_tile>(tiles),
      .tile_count = layout.take<std::int32_t>(1),
      .next_ticket = layout.take<std::int32_t>(1),
      .finished_parts = layout.take<std::int32_t>(tiles),
      .activations = layout.take<bf16>(rows * shape.inner),
      .outputs = layout.take<bf16>(rows * shape.hidden),
      .rounded_inputs = fp8_rows::take(layout, tokens, shape.hidden, input_scaling::by_token),
      .rounded_activations = fp8_rows::take(layout, tokens * active_experts(shape), shape.inner,
                                            input_scaling::by_token),
  };
}

/// Up to here, low tiles that are streamed are quicker than the tile kernels. Four bits leave less
/// time for their instructions, and an expert with several tiles is read several times.
std::int32_t most_streamed_expert_tokens(const moe_weights& weights) {
  const auto format = weights.down.format;
  const auto by_format = format == weight_format::int4    ? 8
                         : format == weight_format::mxfp4 ? 16
                                                          : 48;
  return std::clamp(2 * weights.shape.routed / weights.shape.top_k, 4, by_format);
}

}  // namespace

void cuda_backend::reserve_moe(const moe_shape& shape) {
  TROUPE_ENSURE(shape.top_k > 0 && shape.top_k <= shape.routed);
  TROUPE_ENSURE(shape.routed <= moe_max_experts && active_experts(shape) <= moe_max_active_experts);
  TROUPE_ENSURE(shape.hidden % row_alignment == 0 && shape.inner % row_alignment == 0);
  scratch_layout measure;
  lay_out(measure, shape, context_.limits().tokens);
  context_.reserve_scratch(measure.bytes());
}

void cuda_backend::moe(const moe_op& op) {
  if (op.in.empty()) {
    return;
  }
  auto layout = context_.scratch();
  const auto scratch = lay_out(layout, op.weights.shape, op.in.rows);
  const auto& weights = op.weights;
  const bool is_quantized = weights.gate_up.is_quantized();
  TROUPE_ENSURE(weights.down.format == weights.gate_up.format);
  TROUPE_ENSURE(!is_quantized ||
                (weights.shape.hidden % (2 * weight_tile_rows) == 0 &&
                 weights.activation.halves() * weights.shape.inner % (2 * weight_tile_rows) == 0));
  if (is_lone_token(op)) {
    run_lone_token(context_, op, scratch);
    return;
  }
  if (op.in.rows <= most_streamed_expert_tokens(weights)) {
    const auto height = op.in.rows <= 2 ? 2 : 4;
    route_tokens(context_, *blas_, op, scratch, height);
    stream_experts(context_, op, scratch, height);
  } else if (is_quantized) {
    run_quantized_experts(context_, *blas_, op, scratch);
  } else if (context_.hopper()) {
    route_tokens(context_, *blas_, op, scratch, hopper::moe_tile_height);
    hopper::run_experts(context_, op, scratch);
  } else {
    route_tokens(context_, *blas_, op, scratch, moe_tile_height);
    run_experts(context_, op, scratch);
  }
  combine_experts(context_, op, scratch);
}

}  // namespace troupe::kernels::cuda
