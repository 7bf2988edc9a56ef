// A gated MLP.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

block_pass build_mlp(weight_pieces gate_up, weight_pieces down, const block_context& context) {
  const auto tokens = context.setup.limits.tokens;
  const auto projected =
      context.work.reserve<bf16>("projected", tokens, context.reserve_products(gate_up));
  const auto activations = context.work.reserve<bf16>("mixed", tokens, down.front().columns);
  context.reserve_products(down);
  return [=, &device = context.setup.device](matrix<bf16> out, matrix<const bf16> x,
                                             const forward_step& /*step*/) {
    device.mlp({out, x, gate_up, down, projected.view(x.rows), activations.view(x.rows)});
  };
}

block_pass build(const mlp_block& block, const block_context& context) {
  return build_mlp(context.weights.pieces(block.gate_up), context.weights.pieces(block.down),
                   context);
}

}  // namespace troupe::worker
