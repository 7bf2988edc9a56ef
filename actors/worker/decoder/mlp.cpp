// An MLP.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

activation activation_of(const activation_spec& spec) {
  return {spec.gated, spec.gate_scale, spec.up_scale, spec.up_offset, spec.limit};
}

block_pass build_mlp(weight_pieces gate_up, weight_pieces down, const activation_spec& activation,
                     const block_context& context) {
  const auto tokens = context.setup.limits.tokens;
  const auto projected =
      context.work.reserve<bf16>("projected", tokens, context.reserve_products(gate_up));
  const auto activations = context.work.reserve<bf16>("mixed", tokens, down.front().columns);
  context.reserve_products(down);
  return [=, &device = context.setup.device](matrix<bf16> out, matrix<const bf16> x,
                                             const forward_step& /*step*/) {
    device.mlp({out, x, gate_up, down, projected.view(x.rows), activations.view(x.rows),
                activation_of(activation), /*padded=*/true});
  };
}

block_pass build(const mlp_block& block, const block_context& context) {
  return build_mlp(context.weights.pieces(block.gate_up), context.weights.pieces(block.down),
                   block.activation, context);
}

}  // namespace troupe::worker
