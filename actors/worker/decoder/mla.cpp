// Latent attention over the pool's rows, each sequence by the path that the step's layout chose.
// Its work memory does not depend on the length of any context.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

static_assert(mla_block::latent_size == mla_latent_size &&
              mla_block::shared_key_size == mla_shared_key_size &&
              2 * mla_block::head_size == mla_expanded_size);

block_pass build(const mla_block& block, const block_context& context) {
  auto& device = context.setup.device;
  const auto heads = block.heads;
  const auto* norm = context.weights.floats(block.latent_norm);
  const auto kv_up = context.weights.bf16(block.kv_up);
  const auto tokens = context.setup.limits.tokens;
  const auto context_rows = context.setup.policy.workspace_rows();
  const auto gathered = context.work.reserve<bf16>("gathered", context_rows, mla_row_size);
  const auto expanded = context.work.reserve<bf16>("expanded", context_rows, kv_up.rows);
  const auto partial = context.work.reserve<float>("partial", tokens, heads * mla_value_size);
  const auto log_sum = context.work.reserve<float>("log_sum", tokens, heads);
  device.reserve_mla(heads);
  context.cost.pair_flops += std::int64_t{2} * heads * (mla_query_size + mla_value_size);

  const auto query_width = heads * mla_query_size;
  const auto store = [=, &device, epsilon = block.latent_norm_epsilon, before = context.before](
                         matrix<bf16> projected, const forward_step& step) {
    device.mla_store({.cache = step.pool.rows(before, mla_row_size),
                      .rows = projected.column_range(query_width, mla_row_size),
                      .norm = norm,
                      .norm_epsilon = epsilon,
                      .slots = step.tables.slots});
  };
  const auto core = [=, &device, before = context.before](matrix<bf16> out, matrix<bf16> projected,
                                                          const forward_step& step) {
    const auto& tables = step.tables;
    const auto queries = projected.column_range(0, query_width);
    const auto cache = step.pool.rows(before, mla_row_size);
    const auto absorb = [&](std::int32_t first, std::int32_t end,
                            mirrored<paged_sequence> sequences) {
      device.mla_absorbed({.out = out.row_range(first, end - first),
                           .queries = queries.row_range(first, end - first),
                           .kv_up = kv_up,
                           .cache = cache,
                           .sequences = sequences,
                           .pages = tables.pages});
    };
    absorb(0, tables.decode_rows, tables.decode_attention);
    absorb(tables.decode_rows, tables.chained_rows, tables.chain_attention);
    absorb(tables.chained_rows, tables.absorbed_rows, tables.absorbed_attention);

    const auto rest = tables.rows - tables.absorbed_rows;
    for (const auto& blocks : tables.expansion_rounds) {
      const auto rows = gathered.view(blocks.host.back().first_row + blocks.host.back().rows);
      const auto keys_values = expanded.view(rows.rows);
      device.gather_rows({.out = rows, .cache = cache, .blocks = blocks, .pages = tables.pages});
      device.linear({keys_values, rows.column_range(0, mla_latent_size), kv_up});
      device.mla_expanded({.out = out.row_range(tables.absorbed_rows, rest),
                           .partial = partial.view(rest),
                           .log_sum = log_sum.view(rest),
                           .queries = queries.row_range(tables.absorbed_rows, rest),
                           .keys_values = keys_values,
                           .shared_keys = rows.column_range(mla_latent_size, mla_shared_key_size),
                           .blocks = blocks});
    }
  };
  return context.over_pages(block.in, block.out, store, core);
}

}  // namespace troupe::worker
