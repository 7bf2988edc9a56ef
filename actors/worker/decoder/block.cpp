#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

std::int32_t block_context::reserve_products(weight_pieces pieces) const {
  std::int32_t rows = 0;
  for (const auto& piece : pieces) {
    setup.device.reserve_linear(piece);
    rows += piece.rows;
  }
  return rows;
}

block_pass block_context::between(stack_id in, stack_id out, block_core core,
                                  block_fold fold) const {
  const weight_pieces first = weights.pieces(in);
  const weight_pieces last = weights.pieces(out);
  const auto tokens = setup.limits.tokens;
  const auto projected = work.reserve<bf16>("projected", tokens, reserve_products(first));
  const auto mixed = work.reserve<bf16>("mixed", tokens, last.front().columns);
  reserve_products(last);
  std::optional<work_matrix<bf16>> kept;
  if (fold) {
    kept = work.reserve<bf16>("chains " + std::to_string(folds.size()), setup.limits.chain_tokens,
                              projected.columns);
    folds.push_back({std::move(fold), *kept});
  }
  return [first, last, projected, mixed, kept, core = std::move(core), &device = setup.device](
             matrix<bf16> result, matrix<const bf16> x, const forward_step& step) {
    device.stacked_linear({projected.view(x.rows), x, first, /*padded=*/true});
    core(mixed.view(x.rows), projected.view(x.rows), step);
    if (kept) {
      const auto padded = static_cast<std::int32_t>(projected.stride());
      device.select_rows({kept->view(step.tables.chain_rows()).column_range(0, padded),
                          step.tables.of_chains(projected.view(x.rows))});
    }
    if (!step.only_stores) {
      device.stacked_linear({result, mixed.view(x.rows), last, /*padded=*/true});
    }
  };
}

}  // namespace troupe::worker
