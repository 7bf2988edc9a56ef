#include "troupe/actors/worker/models/dense_weights.hpp"

#include <algorithm>

namespace troupe::worker::dense {

weight_table declare_trunk(const dense_config& config, std::int32_t vocabulary, model_shard shard,
                           const trunk_names& names, weights& into) {
  const auto tokens = vocabulary_share(vocabulary, shard);
  const auto hidden = config.hidden_size;
  weight_table table;
  table.add(into.embedding, {{.name = names.prefix + "embed_tokens.weight",
                              .rows = tokens,
                              .columns = {hidden},
                              .deviation = 1}});
  into.layers.resize(config.layers.size());
  for (std::size_t index = 0; index < into.layers.size(); ++index) {
    const auto prefix = names.of_layer(index);
    auto& layer = into.layers[index];
    table.add(layer.mixer_norm, {names.norm(prefix + "input_layernorm", hidden)});
    table.add(layer.mlp_norm, {names.norm(prefix + "post_attention_layernorm", hidden)});
    table.add(layer.mlp.gate_up,
              {linear_tensor(prefix + "mlp.gate_proj", config.mlp_size, hidden).row_shard(shard),
               linear_tensor(prefix + "mlp.up_proj", config.mlp_size, hidden).row_shard(shard)});
    table.add(layer.mlp.down,
              {output_tensor(prefix + "mlp.down_proj", config, config.mlp_size, shard)});
  }
  table.add(into.final_norm, {names.norm(names.prefix + "norm", hidden)});
  if (config.tied_embeddings) {
    table.allow_copy("lm_head.weight", names.prefix + "embed_tokens.weight");
  } else {
    auto head = linear_tensor("lm_head", vocabulary, hidden, 2);
    head.rows = tokens;
    table.add(into.head, {head});
  }
  return table;
}

tensor_part key_head_tensor(const std::string& layer, const dense_config& config,
                            model_shard shard) {
  const auto shares = std::min(shard.ranks, config.key_heads);
  return linear_tensor(layer, config.key_heads * config.head_size, config.hidden_size)
      .row_shard(shard.rank * shares / shard.ranks, shares);
}

tensor_part output_tensor(const std::string& layer, const dense_config& config, std::int32_t inputs,
                          model_shard shard) {
  return linear_tensor(layer, config.hidden_size, inputs).column_shard(shard);
}

}  // namespace troupe::worker::dense
