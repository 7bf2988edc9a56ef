// KDA and gated DeltaNet, which advance the pool's states.
#include <utility>

#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

static_assert(delta_block::head_size == kda_head_size && delta_block::conv_width == kda_conv_width);

namespace {

kda_inputs split_inputs(matrix<const bf16> projected, const kda_weights& weights) {
  std::int32_t next = 0;
  const auto take = [&](std::int32_t columns) {
    return projected.column_range(std::exchange(next, next + columns), columns);
  };
  kda_inputs inputs{.qkv = take(weights.qkv_columns())};
  if (weights.rule == delta_rule::kimi) {
    inputs.decay_low = take(kda_head_size);
    inputs.gate_low = take(kda_head_size);
  } else {
    inputs.gate_low = take(weights.width());
    inputs.decay_low = take(weights.heads);
  }
  inputs.beta_logit = take(weights.heads);
  return inputs;
}

/// Where the block's part of the journals will lie, once the workspace has its memory.
auto reserve_journals(const delta_block& block, const block_context& context) {
  const auto memory = context.work.reserve<kda_update>(
      "journals " + std::to_string(context.journals.catch_ups.size()), context.journals.count,
      block.heads * journal_updates);
  if (context.journals.count > 0) {
    constexpr auto matrix_bytes = kda_matrix_size * std::int64_t{sizeof(float)};
    context.cost.unwritten_bytes +=
        block.heads * matrix_bytes * journal_updates / (journal_updates + 1);
  }
  return [memory, heads = block.heads] { return kda_journals{memory.view(0).data, heads}; };
}

}  // namespace

block_pass build(const delta_block& block, const block_context& context) {
  auto& device = context.setup.device;
  const auto& loaded = context.weights;
  const kda_weights weights{.rule = block.decay_up ? delta_rule::kimi : delta_rule::gated,
                            .heads = block.heads,
                            .group = block.group,
                            .conv = loaded.floats(block.conv),
                            .a_log = loaded.floats(block.a_log),
                            .dt_bias = loaded.floats(block.dt_bias),
                            .decay_up = loaded.bf16(block.decay_up),
                            .gate_up = loaded.bf16(block.gate_up),
                            .norm = loaded.floats(block.norm),
                            .norm_epsilon = context.spec.norm_epsilon};
  device.reserve_kda(block.heads);

  const auto slots_in = [weights, before = context.before](const pool_memory& pool) {
    return pool.states(before, weights.heads * kda_matrix_size);
  };
  const auto journals = reserve_journals(block, context);
  context.journals.catch_ups.emplace_back(
      [&device, slots_in, journals](const pool_memory& pool,
                                    std::span<const lagging_state> states) {
        device.kda_catch_up({slots_in(pool), journals(), states});
      });
  const auto core = [&device, weights, slots_in, journals](matrix<bf16> out, matrix<bf16> projected,
                                                           const forward_step& step) {
    const auto& tables = step.tables;
    const auto inputs = split_inputs(projected, weights);
    const auto slots = slots_in(step.pool);
    device.kda_decode({tables.of_decodes(out), tables.of_decodes(inputs), weights, slots,
                       tables.decode_states, journals(), tables.decode_journals});
    device.kda_chains(
        {tables.of_chains(out), tables.of_chains(inputs), weights, slots, tables.for_chains()});
    device.kda_prefill({tables.of_prefills(out), tables.of_prefills(inputs), weights, slots,
                        tables.state_sequences, tables.state_chunks});
  };
  const auto fold = [weights, slots_in](backend& on, matrix<const bf16> projected,
                                        const pool_memory& pool, const chain_tables& chains) {
    on.kda_chains({{}, split_inputs(projected, weights), weights, slots_in(pool), chains});
  };
  return context.over_state(block.in, block.out, core, fold);
}

}  // namespace troupe::worker
