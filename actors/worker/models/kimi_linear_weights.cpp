#include "troupe/actors/worker/models/kimi_linear_weights.hpp"

#include "troupe/kernels/mla.hpp"

namespace troupe::worker::kimi {
namespace {

using namespace kernels;

/// Dummy layers add little to the residual stream. Otherwise all tokens drift toward one direction,
/// and the routers send them to the same few experts.
constexpr float output_gain = 0.25F;

void declare(weight_table& table, const kimi_linear_config& config, model_shard shard,
             const std::string& prefix, kda_block& layer) {
  const auto hidden = config.hidden_size;
  const auto heads = config.kda_heads;
  const auto width = heads * kda_head_size;
  const auto conv = [&](const char* name) {
    return tensor_part{.name = prefix + name + "_conv1d.weight",
                       .rows = {width},
                       .columns = {kda_conv_width},
                       .deviation = 0.5F}
        .row_shard(shard);
  };
  table.add(layer.in, {linear_tensor(prefix + "q_proj", width, hidden).row_shard(shard),
                       linear_tensor(prefix + "k_proj", width, hidden).row_shard(shard),
                       linear_tensor(prefix + "v_proj", width, hidden).row_shard(shard),
                       linear_tensor(prefix + "f_a_proj", kda_head_size, hidden),
                       linear_tensor(prefix + "g_a_proj", kda_head_size, hidden),
                       linear_tensor(prefix + "b_proj", heads, hidden).row_shard(shard)});
  layer.core.heads = heads / shard.ranks;
  layer.core.norm_epsilon = config.norm_epsilon;
  table.add(layer.core.conv, {conv("q"), conv("k"), conv("v")});
  const tensor_part a_log{.name = prefix + "A_log",
                          .rows = {heads},
                          .released_as_float = true,
                          .mean = 1,
                          .deviation = 1.5F};
  const tensor_part dt_bias{.name = prefix + "dt_bias",
                            .rows = {width},
                            .released_as_float = true,
                            .mean = -5,
                            .deviation = 4};
  table.add(layer.core.a_log, {a_log.row_shard(shard)});
  table.add(layer.core.dt_bias, {dt_bias.row_shard(shard)});
  table.add(layer.core.decay_up,
            {linear_tensor(prefix + "f_b_proj", width, kda_head_size).row_shard(shard)});
  table.add(layer.core.gate_up,
            {linear_tensor(prefix + "g_b_proj", width, kda_head_size).row_shard(shard)});
  table.add(layer.core.norm, {norm_tensor(prefix + "o_norm", kda_head_size)});
  table.add(layer.out,
            {linear_tensor(prefix + "o_proj", hidden, width, output_gain).column_shard(shard)});
}

void declare(weight_table& table, const kimi_linear_config& config, model_shard shard,
             const std::string& prefix, mla_block& layer) {
  const auto hidden = config.hidden_size;
  const auto heads = config.mla_heads;
  table.add(layer.in,
            {linear_tensor(prefix + "q_proj", heads * mla_query_size, hidden, 2).row_shard(shard),
             linear_tensor(prefix + "kv_a_proj_with_mqa", mla_row_size, hidden)});
  table.add(layer.latent_norm, {norm_tensor(prefix + "kv_a_layernorm", mla_latent_size)});
  table.add(layer.kv_up, {linear_tensor(prefix + "kv_b_proj",
                                        heads * (mla_key_size + mla_value_size), mla_latent_size)
                              .row_shard(shard)});
  table.add(layer.out,
            {linear_tensor(prefix + "o_proj", hidden, heads * mla_value_size, output_gain)
                 .column_shard(shard)});
}

void declare(weight_table& table, const kimi_linear_config& config, model_shard shard,
             const std::string& prefix, mlp_block& layer) {
  const auto hidden = config.hidden_size;
  table.add(layer.gate_up,
            {linear_tensor(prefix + "gate_proj", config.mlp_size, hidden).row_shard(shard),
             linear_tensor(prefix + "up_proj", config.mlp_size, hidden).row_shard(shard)});
  table.add(layer.down, {linear_tensor(prefix + "down_proj", hidden, config.mlp_size, output_gain)
                             .column_shard(shard)});
}

void declare(weight_table& table, const kimi_linear_config& config, model_shard shard,
             const std::string& prefix, moe_block& layer) {
  const auto hidden = config.hidden_size;
  const auto inner = config.expert_size;
  table.add(layer.router, {linear_tensor(prefix + "gate", config.experts, hidden)});
  table.add(layer.bias, {{.name = prefix + "gate.e_score_correction_bias",
                          .rows = {config.experts},
                          .deviation = 0.002F}});
  std::vector<tensor_part> gate_up;
  std::vector<tensor_part> down;
  for (std::int32_t index = 0; index < config.experts; ++index) {
    const auto expert = prefix + "experts." + std::to_string(index) + ".";
    gate_up.push_back(linear_tensor(expert + "w1", inner, hidden).row_shard(shard));
    gate_up.push_back(linear_tensor(expert + "w3", inner, hidden).row_shard(shard));
    down.push_back(linear_tensor(expert + "w2", hidden, inner, output_gain).column_shard(shard));
  }
  // The checkpoint holds its shared experts as one wide MLP, which is the sum of its slices.
  const auto shared = prefix + "shared_experts.";
  const auto count = config.shared_experts;
  for (std::int32_t index = 0; index < count; ++index) {
    for (const char* name : {"gate_proj", "up_proj"}) {
      gate_up.push_back(linear_tensor(shared + name, count * inner, hidden)
                            .row_shard(index, count)
                            .row_shard(shard));
    }
    down.push_back(linear_tensor(shared + "down_proj", hidden, count * inner, output_gain)
                       .column_shard(index, count)
                       .column_shard(shard));
  }
  table.add(layer.gate_up, std::move(gate_up));
  table.add(layer.down, std::move(down));
}

}  // namespace

weight_table declare_weights(const kimi_linear_config& config, std::int32_t vocabulary,
                             model_shard shard, weights& into) {
  const auto tokens = vocabulary_share(vocabulary, shard);
  const auto hidden = config.hidden_size;
  weight_table table;
  table.add(
      into.embedding,
      {{.name = "model.embed_tokens.weight", .rows = tokens, .columns = {hidden}, .deviation = 1}});
  into.layers.resize(config.layers.size());
  std::int32_t kda_layers = 0;
  std::int32_t mla_layers = 0;
  std::int32_t expert_layers = 0;
  for (std::size_t index = 0; index < config.layers.size(); ++index) {
    const auto prefix = "model.layers." + std::to_string(index) + ".";
    auto& layer = into.layers[index];
    table.add(layer.mixer_norm, {norm_tensor(prefix + "input_layernorm", hidden)});
    if (config.layers[index].mixer == mixer_kind::recurrent) {
      declare(table, config, shard, prefix + "self_attn.",
              layer.mixer.emplace<kda_block>(kda_block{kda_layers++}));
    } else {
      declare(table, config, shard, prefix + "self_attn.",
              layer.mixer.emplace<mla_block>(mla_block{mla_layers++}));
    }
    table.add(layer.feed_forward_norm, {norm_tensor(prefix + "post_attention_layernorm", hidden)});
    if (config.layers[index].has_experts) {
      declare(table, config, shard, prefix + "block_sparse_moe.",
              layer.feed_forward.emplace<moe_block>(moe_block{expert_layers++}));
    } else {
      declare(table, config, shard, prefix + "mlp.", layer.feed_forward.emplace<mlp_block>());
    }
  }
  table.add(into.final_norm, {norm_tensor("model.norm", hidden)});
  if (config.tied_embeddings) {
    table.allow_copy("lm_head.weight", "model.embed_tokens.weight");
  } else {
    auto head = linear_tensor("lm_head", vocabulary, hidden, 2);
    head.rows = tokens;
    table.add(into.head, {head});
  }
  return table;
}

}  // namespace troupe::worker::kimi
