// Grouped-query attention over the pool's rows.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

block_pass build(const gqa_block& block, const block_context& context) {
  auto& device = context.setup.device;
  const gqa_shape shape{block.heads, block.key_heads, block.head_size};
  const gqa_encoding encoding{
      .query_norm = context.weights.floats(block.query_norm),
      .key_norm = context.weights.floats(block.key_norm),
      .norm_epsilon = context.spec.norm_epsilon,
      .frequencies = context.rotary_frequencies,
      .pairs = static_cast<std::int32_t>(context.spec.rotary.frequencies.size()),
      .rotary_factor = context.spec.rotary.factor};
  device.reserve_gqa(shape);
  context.cost.pair_flops += std::int64_t{4} * shape.query_width();

  const auto core = [&device, shape, encoding, before = context.before](
                        matrix<bf16> out, matrix<bf16> projected, const forward_step& step) {
    const auto& tables = step.tables;
    const auto qkv_width = shape.query_width() + shape.cached_width();
    const auto cache = step.pool.rows(before, shape.cached_width());
    device.gqa_store({.shape = shape,
                      .cache = cache,
                      .qkv = projected.column_range(0, qkv_width),
                      .encoding = encoding,
                      .positions = tables.positions,
                      .slots = tables.slots});
    const auto attend = [&](std::int32_t first, std::int32_t count,
                            mirrored<paged_sequence> sequences) {
      const auto rows = projected.row_range(first, count);
      device.gqa_attend({.shape = shape,
                         .out = out.row_range(first, count),
                         .queries = rows.column_range(0, shape.query_width()),
                         .gates = rows.column_range(qkv_width, rows.columns - qkv_width),
                         .cache = cache,
                         .sequences = sequences,
                         .pages = tables.pages});
    };
    attend(0, tables.decode_rows, tables.decode_attention);
    attend(tables.decode_rows, tables.rows - tables.decode_rows, tables.prefill_attention);
  };
  return context.between(block.in, block.out, core);
}

}  // namespace troupe::worker
