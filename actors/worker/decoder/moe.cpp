// A mixture of experts. Routing and the experts are one operation, so that a GPU can fuse them.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

block_pass build(const moe_block& block, const block_context& context) {
  auto& device = context.setup.device;
  const auto& loaded = context.weights;
  const moe_shape shape{.hidden = context.spec.hidden,
                        .inner = context.spec.tensors[block.down].columns(),
                        .routed = block.routed,
                        .shared = block.shared,
                        .top_k = block.top_k};
  TROUPE_ENSURE(loaded.pieces(block.gate_up).size() == 1 && loaded.pieces(block.down).size() == 1);
  const moe_weights weights{.shape = shape,
                            .router = loaded.bf16(block.router),
                            .bias = loaded.floats(block.bias),
                            .gate_up = loaded.pieces(block.gate_up).front(),
                            .down = loaded.pieces(block.down).front(),
                            .renormalize = block.renormalize,
                            .scale = block.scale};
  device.reserve_moe(shape);

  const auto expert_bytes =
      2 * weights.gate_up.row_bytes * shape.inner + weights.down.row_bytes * shape.hidden;
  context.cost.expert_bytes += expert_bytes;
  context.cost.weight_bytes -= shape.routed * expert_bytes;
  context.cost.token_flops -=
      std::int64_t{6} * shape.inner * shape.hidden * (shape.routed - shape.top_k);

  return [&device, weights, index = context.expert_layers++](matrix<bf16> out, matrix<const bf16> x,
                                                             const forward_step& step) {
    device.moe({out, x, weights, step.distinct_experts + index});
  };
}

}  // namespace troupe::worker
