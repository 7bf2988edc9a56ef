// How a block of a model's description becomes part of the forward pass. Each kind of block has a
// file of its name.
#pragma once

#include <functional>

#include "troupe/actors/worker/decoder/workspace.hpp"
#include "troupe/actors/worker/pool_memory.hpp"
#include "troupe/actors/worker/step_tables.hpp"
#include "troupe/actors/worker/weights/weight_loader.hpp"
#include "troupe/config/families/model_spec.hpp"
#include "troupe/kernels/collective.hpp"

namespace troupe::worker {

struct model_setup {
  kernels::backend& device;
  kernels::collective& ranks;
  model_shard shard;
  weight_source weights;
  kernels::step_limits limits;
  attention_policy policy;
};

struct forward_step {
  const step_tables& tables;
  const pool_memory& pool;
  const kernels::seat_state* seats;
  /// One for each mixture of experts, written by the pass.
  std::int32_t* distinct_experts = nullptr;
};

/// Queues a block's operations on the normed rows `x`. A pass may be recorded in a graph, so it
/// neither allocates nor waits for the device. It may write `out` as a padded product does.
/// A block that uses the pool may get fewer rows in `out` than in `x`: the step's `kept_rows`.
using block_pass =
    std::function<void(kernels::matrix<kernels::bf16> out, kernels::matrix<const kernels::bf16> x,
                       const forward_step& step)>;

/// A block's own work, from the output of its first matrix product to the input of its last.
using block_core =
    std::function<void(kernels::matrix<kernels::bf16> out, kernels::matrix<kernels::bf16> projected,
                       const forward_step& step)>;

/// Advances a block's states along chains, given their rows of `projected` as its core left them.
using block_fold =
    std::function<void(kernels::backend& device, kernels::matrix<const kernels::bf16> projected,
                       const pool_memory& pool, const kernels::chain_tables& chains)>;

/// Writes the rows of `projected` into their pages.
using block_store =
    std::function<void(kernels::matrix<kernels::bf16> projected, const forward_step& step)>;

struct kept_fold {
  block_fold fold;
  work_matrix<kernels::bf16> projected;
};

/// Writes what a block's part of these states lacks.
using block_catch_up =
    std::function<void(const pool_memory& pool, std::span<const kernels::lagging_state> states)>;

/// The journals of all blocks (kernels/kda_journal.hpp).
struct block_journals {
  std::int32_t count = 0;
  std::vector<block_catch_up> catch_ups;
};

/// What blocks are built from, one after the other. A pass may refer to the device, the weights and
/// the workspace, but not to the context itself.
struct block_context {
  const model_setup& setup;
  const model_spec& spec;  ///< Of this rank.
  const loaded_weights& weights;
  workspace& work;
  const float* rotary_frequencies;
  step_cost& cost;  ///< A block corrects it for attention, and for weights that a token skips.
  std::int32_t& expert_layers;
  std::vector<kept_fold>& folds;
  block_journals& journals;
  cache_geometry before;  ///< What the earlier blocks keep in the pool.

  /// Tells the device of the products with these pieces, and returns their rows.
  std::int32_t reserve_products(kernels::weight_pieces pieces) const;
  /// The pass `out * core(in * x)` of a block that has a state.
  block_pass over_state(stack_id in, stack_id out, block_core core, block_fold fold) const;
  /// The same of one that has pages. Its core gets only the rows that `out` has.
  block_pass over_pages(stack_id in, stack_id out, block_store store, block_core core) const;
};

kernels::activation activation_of(const activation_spec& spec);

block_pass build_mlp(kernels::weight_pieces gate_up, kernels::weight_pieces down,
                     const activation_spec& activation, const block_context& context);

block_pass build(const gqa_block& block, const block_context& context);
block_pass build(const mla_block& block, const block_context& context);
block_pass build(const delta_block& block, const block_context& context);
block_pass build(const ssm_block& block, const block_context& context);
block_pass build(const mlp_block& block, const block_context& context);
block_pass build(const moe_block& block, const block_context& context);

}  // namespace troupe::worker
