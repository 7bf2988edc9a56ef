#include "troupe/actors/worker/decoder/layer_stack.hpp"

#include <algorithm>

namespace troupe::worker {

using namespace kernels;

namespace {

bool uses_pool(const block_spec& block) {
  return geometry_of(block) != cache_geometry{};
}

/// They may take a fiftieth of the memory that the weights leave.
std::int32_t count_journals(const model_spec& spec, const model_setup& setup) {
  std::int64_t heads = 0;
  for (const auto& layer : spec.body) {
    for (const auto& block : layer.branches) {
      const auto* const delta = std::get_if<delta_block>(&block);
      heads += delta != nullptr ? delta->heads : 0;
    }
  }
  if (heads == 0) {
    return 0;
  }
  const std::int64_t bytes = heads * journal_updates * std::int64_t{sizeof(kda_update)};
  return static_cast<std::int32_t>(std::min<std::int64_t>(
      setup.limits.journals, setup.device.measure_memory().free_bytes / 50 / bytes));
}

}  // namespace

layer_stack::layer_stack(const model_spec& spec, const model_setup& setup, cache_geometry before)
    : device_(setup.device),
      ranks_(setup.ranks),
      weights_(spec.tensors, device_, setup.weights),
      journals_{count_journals(spec, setup)},
      final_norm_(weights_.floats(spec.final_norm)),
      norm_epsilon_(spec.norm_epsilon),
      rotary_frequencies_(device_, 1, gqa_max_head_size / 2),
      residual_(work_.reserve<float>("residual", setup.limits.tokens, spec.hidden)),
      normed_(work_.reserve<bf16>("normed", setup.limits.tokens, spec.hidden)) {
  if (const auto& frequencies = spec.rotary.frequencies; !frequencies.empty()) {
    device_.upload(rotary_frequencies_.data(), frequencies.data(),
                   std::ssize(frequencies) * std::int64_t{sizeof(float)});
  }
  const auto build_on = [&](backend& device, workspace& work, const block_spec& block) {
    const model_setup own{device,        setup.ranks,  setup.shard,
                          setup.weights, setup.limits, setup.policy};
    const block_context context{
        own,         spec,           weights_, work,      rotary_frequencies_.data(),
        extra_cost_, expert_layers_, folds_,   journals_, before};
    before += geometry_of(block);
    return std::visit([&](const auto& kind) { return build(kind, context); }, block);
  };
  for (const auto& layer : spec.body) {
    const auto branches = static_cast<std::int32_t>(layer.branches.size());
    if (std::ranges::any_of(layer.branches, uses_pool)) {
      TROUPE_ENSURE(std::ranges::all_of(layer.branches, uses_pool));
      last_pool_user_ = body_.size();
    }
    auto& built = body_.emplace_back(built_sublayer{
        .norm = weights_.floats(layer.norm),
        .first = build_on(device_, work_, layer.branches.front()),
        .update = work_.reserve<bf16>("update", setup.limits.tokens, branches * spec.hidden),
        .bias = weights_.floats(layer.bias)});
    if (branches > 1) {
      beside_ = &device_.beside();
      built.second = build_on(*beside_, work_beside_, layer.branches.back());
    }
  }
  work_.allocate(device_);
  work_beside_.allocate(device_);
}

void layer_stack::forward(const forward_step& step, matrix<const bf16> update) {
  const auto& tables = step.tables;
  add_norm_op norm{.out = normed_.view(tables.rows),
                   .residual = residual_.view(tables.rows),
                   .update = update,
                   .epsilon = norm_epsilon_};
  for (std::size_t index = 0; index < body_.size(); ++index) {
    const auto& layer = body_[index];
    norm.weight = layer.norm;
    device_.add_norm(norm);
    const auto x = norm.out;
    if (index == last_pool_user_ && tables.result_rows < tables.rows) {
      norm.out = normed_.view(tables.result_rows);
      norm.residual_rows = tables.kept_rows;
    }
    const auto branches = layer.update.view(norm.out.rows);
    if (layer.second) {
      beside_->await(device_);
      layer.second(branches.column_range(x.columns, x.columns), x, step);
    }
    layer.first(branches.column_range(0, x.columns), x, step);
    if (layer.second) {
      device_.await(*beside_);
    }
    if (branches.empty()) {
      return;  // Nothing reads the result.
    }
    ranks_.all_reduce(branches);
    norm.update = branches;
    norm.bias = layer.bias;
  }
  norm.weight = final_norm_;
  device_.add_norm(norm);
}

void layer_stack::catch_up(const pool_memory& pool, std::span<const lagging_state> states) const {
  for (const auto& of_block : journals_.catch_ups) {
    of_block(pool, states);
  }
}

void layer_stack::fold(const forward_step& step) {
  const auto chains = step.tables.for_chains(step.seats);
  device_.settle();
  for (const auto& [fold, projected] : folds_) {
    fold(device_, projected.view(step.tables.chain_rows()), step.pool, chains);
  }
}

}  // namespace troupe::worker
