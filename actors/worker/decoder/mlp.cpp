// A gated MLP.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

block_pass build(const mlp_block& block, const block_context& context) {
  const auto activate = [&device = context.setup.device](matrix<bf16> out, matrix<bf16> gate_up,
                                                         const forward_step& /*step*/) {
    device.swiglu({out, gate_up});
  };
  return context.between(block.gate_up, block.down, activate);
}

}  // namespace troupe::worker
