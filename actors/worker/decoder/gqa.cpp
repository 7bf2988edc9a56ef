// Grouped-query attention, over the pool's pages or over a window in its states.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

namespace {

struct attention_layer {
  backend& device;
  gqa_shape shape;
  gqa_encoding encoding;
  gqa_scoring scoring;
  cache_geometry before;

  std::int32_t qkv_width() const { return shape.query_width() + shape.cached_width(); }
  paged_rows pages_in(const pool_memory& pool) const {
    return pool.rows(before, shape.cached_width());
  }

  void store(const paged_rows& cache, matrix<bf16> projected, const step_tables& tables) const {
    device.gqa_store({.shape = shape,
                      .cache = cache,
                      .qkv = projected.column_range(0, qkv_width()),
                      .encoding = encoding,
                      .positions = tables.positions,
                      .slots = tables.slots});
  }
};

block_pass build_paged(const gqa_block& block, const attention_layer& layer,
                       const block_context& context) {
  const auto store = [layer](matrix<bf16> projected, const forward_step& step) {
    layer.store(layer.pages_in(step.pool), projected, step.tables);
  };
  const auto core = [layer](matrix<bf16> out, matrix<bf16> projected, const forward_step& step) {
    const auto& tables = step.tables;
    const auto attend = [&](matrix<bf16> results, matrix<bf16> rows,
                            mirrored<paged_sequence> sequences) {
      layer.device.gqa_attend(
          {.shape = layer.shape,
           .out = results,
           .queries = rows.column_range(0, layer.shape.query_width()),
           .gates = rows.column_range(layer.qkv_width(), rows.columns - layer.qkv_width()),
           .cache = layer.pages_in(step.pool),
           .sequences = sequences,
           .pages = tables.pages,
           .scoring = layer.scoring});
    };
    attend(tables.of_decodes(out), tables.of_decodes(projected), tables.decode_attention);
    attend(tables.of_chains(out), tables.of_chains(projected), tables.chain_attention);
    attend(tables.of_prefills(out), tables.of_prefills(projected), tables.prefill_attention);
  };
  return context.over_pages(block.in, block.out, store, core);
}

block_pass build_windowed(const gqa_block& block, const attention_layer& layer,
                          const block_context& context) {
  const auto op = [layer, window = block.window]<class Tables>(
                      matrix<bf16> out, matrix<const bf16> qkv, const pool_memory& pool,
                      const Tables& tables) {
    return window_op<Tables>{.shape = layer.shape,
                             .out = out,
                             .qkv = qkv,
                             .scoring = layer.scoring,
                             .rings = pool.rings(layer.before, window, layer.shape.cached_width()),
                             .tables = tables};
  };
  const auto core = [layer, op](matrix<bf16> out, matrix<bf16> qkv, const forward_step& step) {
    TROUPE_ENSURE(qkv.columns == layer.qkv_width());  // A window has no output gate.
    const auto& tables = step.tables;
    layer.store({}, qkv, tables);
    layer.device.window_decode(
        op(tables.of_decodes(out), tables.of_decodes(qkv), step.pool, tables.for_decode()));
    layer.device.window_chains(
        op(tables.of_chains(out), tables.of_chains(qkv), step.pool, tables.for_chains()));
    layer.device.window_prefill(
        op(tables.of_prefills(out), tables.of_prefills(qkv), step.pool, tables.for_prefill()));
  };
  const auto fold = [op](backend& on, matrix<const bf16> qkv, const pool_memory& pool,
                         const chain_tables& chains) {
    on.window_chains(op({}, qkv, pool, chains));
  };
  return context.over_state(block.in, block.out, core, fold);
}

}  // namespace

block_pass build(const gqa_block& block, const block_context& context) {
  const auto& loaded = context.weights;
  const auto& rotary = context.spec.rotary;
  const attention_layer layer{
      .device = context.setup.device,
      .shape = {block.heads, block.key_heads, block.head_size},
      .encoding = {.query_norm = loaded.floats(block.query_norm),
                   .key_norm = loaded.floats(block.key_norm),
                   .norm_epsilon = context.spec.norm_epsilon,
                   .frequencies = context.rotary_frequencies,
                   .pairs = static_cast<std::int32_t>(rotary.frequencies.size()),
                   .rotary_factor = rotary.factor,
                   .bias = loaded.floats(block.in_bias)},
      .scoring = {block.score_scale, block.out_scale, loaded.floats(block.sinks),
                  block.hides_first_key ? 1 : 0},
      .before = context.before};
  const auto pair_flops = std::int64_t{4} * layer.shape.query_width();
  if (block.window > 0) {
    context.cost.token_flops += block.window * pair_flops;
    return build_windowed(block, layer, context);
  }
  layer.device.reserve_gqa(layer.shape);
  context.cost.pair_flops += pair_flops;
  return build_paged(block, layer, context);
}

}  // namespace troupe::worker
