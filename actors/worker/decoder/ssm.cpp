// Mamba-2, which advances the pool's states.
#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

static_assert(ssm_block::conv_width == ssm_conv_width &&
              ssm_block::most_group_channels == ssm_max_group_width);

namespace {

/// Gates and norms y in place.
using gate_pass = std::function<void(matrix<bf16> y, matrix<const bf16> gates)>;

gate_pass build_gate(const ssm_block& block, const block_context& context) {
  const auto& setup = context.setup;
  const ssm_gate_op shared{.groups = block.groups,
                           .gate_scale = block.gate_scale,
                           .out_scale = block.out_scale,
                           .norm = context.weights.floats(block.norm),
                           .norm_epsilon = context.spec.norm_epsilon,
                           .norms_first = block.norms_first,
                           .own_column = setup.shard.rank / block.group_sharers,
                           .sharers = block.norm ? block.group_sharers : 1};
  const auto mean_squares = context.work.reserve<float>("mean squares", setup.limits.tokens,
                                                        round_up(setup.shard.ranks, row_alignment));
  return [shared, mean_squares, &device = setup.device, &ranks = setup.ranks](
             matrix<bf16> y, matrix<const bf16> gates) {
    auto op = shared;
    op.y = y;
    op.gates = gates;
    if (op.sharers > 1) {
      op.mean_squares = mean_squares.view(y.rows);
      device.ssm_measure(op);
      ranks.all_reduce(op.mean_squares);
    }
    device.ssm_gate(op);
  };
}

}  // namespace

block_pass build(const ssm_block& block, const block_context& context) {
  auto& device = context.setup.device;
  const auto& loaded = context.weights;
  const ssm_shape shape{block.heads, block.head_size, block.groups, block.state_size};
  const ssm_weights weights{.conv = loaded.floats(block.conv),
                            .conv_bias = loaded.floats(block.conv_bias),
                            .a_log = loaded.floats(block.a_log),
                            .step_bias = loaded.floats(block.step_bias),
                            .skip = loaded.floats(block.skip),
                            .step_scale = block.step_scale};
  device.reserve_ssm(shape);
  context.cost.token_flops += 4 * shape.head_floats() * shape.heads;

  const auto op = [shape, weights, before = context.before]<class Tables>(
                      matrix<bf16> out, matrix<const bf16> projected, const pool_memory& pool,
                      const Tables& tables) {
    return ssm_op<Tables>{
        .shape = shape,
        .out = out,
        .in = projected.column_range(shape.width(), shape.channels()),
        .step_logits = projected.column_range(shape.width() + shape.channels(), shape.heads),
        .weights = weights,
        .slots = pool.states(before, shape.heads * shape.head_floats()),
        .tables = tables};
  };
  const auto core = [&device, op, gate = build_gate(block, context)](
                        matrix<bf16> out, matrix<bf16> projected, const forward_step& step) {
    const auto& tables = step.tables;
    device.ssm_decode(
        op(tables.of_decodes(out), tables.of_decodes(projected), step.pool, tables.for_decode()));
    device.ssm_chains(
        op(tables.of_chains(out), tables.of_chains(projected), step.pool, tables.for_chains()));
    device.ssm_prefill(op(tables.of_prefills(out), tables.of_prefills(projected), step.pool,
                          tables.for_prefill()));
    gate(out, projected.column_range(0, out.columns));
  };
  const auto fold = [op](backend& on, matrix<const bf16> projected, const pool_memory& pool,
                         const chain_tables& chains) {
    on.ssm_chains(op({}, projected, pool, chains));
  };
  return context.over_state(block.in, block.out, core, fold);
}

}  // namespace troupe::worker
