// Kimi-Linear's forward pass, for every device.
#include "troupe/actors/worker/models/kimi_linear.hpp"

#include <algorithm>

#include "troupe/actors/worker/models/kimi_linear_weights.hpp"
#include "troupe/actors/worker/models/latent_attention.hpp"

namespace troupe::worker {
namespace kimi {
namespace {

using namespace kernels;

/// The reference implementation leaves this one norm at its default, whatever the config says.
constexpr float latent_norm_epsilon = 1e-6F;

/// The shapes that one rank computes.
kimi_linear_config cut(kimi_linear_config config, model_shard shard) {
  for (auto* size : {&config.kda_heads, &config.mla_heads, &config.mlp_size, &config.expert_size}) {
    *size /= shard.ranks;
  }
  return config;
}

class kimi_linear final : public model {
public:
  kimi_linear(const kimi_linear_config& config, std::int32_t vocabulary, const model_setup& setup)
      : config_(cut(config, setup.shard)),
        device_(setup.device),
        ranks_(setup.ranks),
        first_token_(vocabulary_share(vocabulary, setup.shard).first),
        memory_(load(declare_weights(config, vocabulary, setup.shard, weights_), setup.weights)),
        residual_(device_, setup.limits.tokens, config.hidden_size),
        normed_(device_, setup.limits.tokens, config.hidden_size),
        update_(device_, setup.limits.tokens, config.hidden_size),
        projected_(device_, setup.limits.tokens, widest_projection()),
        mixed_(device_, setup.limits.tokens, widest_mixture()),
        attention_(setup, config_.mla_heads) {
    device_.reserve_kda(config_.kda_heads);
    device_.reserve_moe(expert_shape());
  }

  void forward(const forward_step& step) override {
    const auto residual = residual_.view(step.tables.rows, config_.hidden_size);
    const auto x = normed_.view(step.tables.rows, config_.hidden_size);
    matrix<const bf16> update;
    const auto add_and_norm = [&](const float* weight) {
      device_.add_norm({x, residual, update, weight, config_.norm_epsilon});
    };
    const auto run_block = [&](const auto& block) {
      const auto out = this->run(block, x, step);
      ranks_.all_reduce(out);
      return out;
    };

    device_.embed(
        {residual, weights_.embedding, step.tables.sources, step.seat_tokens, first_token_});
    ranks_.all_reduce(residual);
    for (const auto& layer : weights_.layers) {
      add_and_norm(layer.mixer_norm);
      update = std::visit(run_block, layer.mixer);
      add_and_norm(layer.feed_forward_norm);
      update = std::visit(run_block, layer.feed_forward);
    }
    add_and_norm(weights_.final_norm);
  }

  matrix<const bf16> hidden(std::int32_t rows) const override {
    return normed_.view(rows, config_.hidden_size);
  }

  matrix<const bf16> head() const override {
    return config_.tied_embeddings ? weights_.embedding : weights_.head;
  }

  std::int32_t expert_layers() const override {
    return static_cast<std::int32_t>(std::count_if(config_.layers.begin(), config_.layers.end(),
                                                   [](auto layer) { return layer.has_experts; }));
  }

  std::int64_t weight_bytes() const override { return weight_bytes_; }

private:
  matrix<bf16> run(const kda_block& block, matrix<const bf16> x, const forward_step& step) {
    const auto& tables = step.tables;
    const auto width = config_.kda_heads * kda_head_size;
    const auto projected = project(projected_, x, block.in);
    const auto inputs = [&](std::int32_t first, std::int32_t count) {
      const auto rows = projected.row_range(first, count);
      return kda_inputs{
          .qkv = rows.column_range(0, 3 * width),
          .decay_low = rows.column_range(3 * width, kda_head_size),
          .gate_low = rows.column_range(3 * width + kda_head_size, kda_head_size),
          .beta_logit = rows.column_range(3 * width + 2 * kda_head_size, config_.kda_heads)};
    };
    const auto slots =
        step.pool.states(block.index, width * kda_head_size, (kda_conv_width - 1) * 3 * width);
    const auto out = mixed_.view(x.rows, width);
    const auto decodes = tables.decode_rows;
    device_.kda_decode({.out = out.row_range(0, decodes),
                        .in = inputs(0, decodes),
                        .weights = block.core,
                        .slots = slots,
                        .states = tables.decode_states});
    device_.kda_prefill({.out = out.row_range(decodes, x.rows - decodes),
                         .in = inputs(decodes, x.rows - decodes),
                         .weights = block.core,
                         .slots = slots,
                         .sequences = tables.kda_sequences,
                         .chunks = tables.kda_chunks});
    return project(update_, out, block.out);
  }

  matrix<bf16> run(const mla_block& block, matrix<const bf16> x, const forward_step& step) {
    const auto query_width = config_.mla_heads * mla_query_size;
    const auto projected = project(projected_, x, block.in);
    const auto cache = step.pool.rows(block.index, mla_row_size);
    device_.mla_store({.cache = cache,
                       .rows = projected.column_range(query_width, mla_row_size),
                       .norm = block.latent_norm,
                       .norm_epsilon = latent_norm_epsilon,
                       .slots = step.tables.slots});
    const auto out = mixed_.view(x.rows, config_.mla_heads * mla_value_size);
    attention_.run(out, projected.column_range(0, query_width), block.kv_up, cache, step.tables);
    return project(update_, out, block.out);
  }

  matrix<bf16> run(const mlp_block& block, matrix<const bf16> x, const forward_step& /*step*/) {
    const auto activated = mixed_.view(x.rows, config_.mlp_size);
    device_.swiglu({activated, project(projected_, x, block.gate_up)});
    return project(update_, activated, block.down);
  }

  matrix<bf16> run(const moe_block& block, matrix<const bf16> x, const forward_step& step) {
    const auto out = update_.view(x.rows, config_.hidden_size);
    device_.moe({.out = out,
                 .in = x,
                 .weights = {.shape = expert_shape(),
                             .router = block.router,
                             .bias = block.bias,
                             .gate_up = block.gate_up,
                             .down = block.down,
                             .renormalize = config_.renormalize_routing,
                             .scale = config_.routed_scale},
                 .distinct_experts = step.distinct_experts + block.index});
    return out;
  }

  matrix<bf16> project(const device_buffer<bf16>& into, matrix<const bf16> x,
                       weight_matrix weight) {
    const auto out = into.view(x.rows, weight.rows);
    device_.linear({out, x, weight});
    return out;
  }

  memory load(const weight_table& table, const weight_source& source) {
    weight_bytes_ = table.device_bytes();
    return load_weights(table, device_, source);
  }

  moe_shape expert_shape() const {
    return {.hidden = config_.hidden_size,
            .inner = config_.expert_size,
            .routed = config_.experts,
            .shared = config_.shared_experts,
            .top_k = config_.experts_per_token};
  }

  std::int32_t widest_projection() const {
    return std::max({(3 * config_.kda_heads + 2) * kda_head_size + config_.kda_heads,
                     config_.mla_heads * mla_query_size + mla_row_size, 2 * config_.mlp_size});
  }

  std::int32_t widest_mixture() const {
    return std::max(
        {config_.kda_heads * kda_head_size, config_.mla_heads * mla_value_size, config_.mlp_size});
  }

  kimi_linear_config config_;
  backend& device_;
  collective& ranks_;
  token_id first_token_;  ///< Of this rank's rows of the embedding.
  weights weights_;
  std::int64_t weight_bytes_ = 0;
  memory memory_;
  device_buffer<float> residual_;
  device_buffer<bf16> normed_;
  device_buffer<bf16> update_;     ///< A block's output, until the next norm adds it.
  device_buffer<bf16> projected_;  ///< A block's stacked input projections.
  device_buffer<bf16> mixed_;      ///< The input of a block's output projection.
  latent_attention attention_;
};

}  // namespace
}  // namespace kimi

std::unique_ptr<model> load_family(const kimi_linear_config& config, std::int32_t vocabulary,
                                   const model_setup& setup) {
  return std::make_unique<kimi::kimi_linear>(config, vocabulary, setup);
}

}  // namespace troupe::worker
