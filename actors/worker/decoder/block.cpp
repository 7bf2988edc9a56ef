#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {
namespace {

using namespace kernels;

void project(backend& device, matrix<bf16> out, matrix<const bf16> in,
             const std::vector<weight_matrix>& pieces) {
  std::int32_t first = 0;
  for (const auto& piece : pieces) {
    device.linear({out.column_range(first, piece.rows), in, piece});
    first += piece.rows;
  }
}

}  // namespace

block_pass block_context::between(stack_id in, stack_id out, block_core core) const {
  const auto tokens = setup.limits.tokens;
  const auto projected = work.reserve<bf16>("projected", tokens, spec.tensors[in].rows());
  const auto mixed = work.reserve<bf16>("mixed", tokens, spec.tensors[out].columns());
  return [in, out, projected, mixed, core = std::move(core), &device = setup.device,
          &loaded = weights](matrix<bf16> result, matrix<const bf16> x, const forward_step& step) {
    project(device, projected.view(x.rows), x, loaded.pieces(in));
    core(mixed.view(x.rows), projected.view(x.rows), step);
    project(device, result, mixed.view(x.rows), loaded.pieces(out));
  };
}

}  // namespace troupe::worker
