// Llama and SmolLM2: grouped-query attention in every layer, and so no state.
#include "troupe/actors/worker/models/dense_families.hpp"

namespace troupe::worker::dense {

weight_table declare_weights(const llama_config& config, std::int32_t vocabulary, model_shard shard,
                             weights& into) {
  const trunk_names names{"model.", norm_tensor};
  const auto width = config.heads * config.head_size;
  auto table = declare_trunk(config, vocabulary, shard, names, into);
  for (std::int32_t index = 0; index < std::ssize(into.layers); ++index) {
    const auto prefix = names.of_layer(index) + "self_attn.";
    auto& block = into.layers[index].mixer.emplace<attention_block>(attention_block{index});
    table.add(block.in,
              {linear_tensor(prefix + "q_proj", width, config.hidden_size).row_shard(shard),
               key_head_tensor(prefix + "k_proj", config, shard),
               key_head_tensor(prefix + "v_proj", config, shard)});
    table.add(block.out, {output_tensor(prefix + "o_proj", config, width, shard)});
  }
  return table;
}

}  // namespace troupe::worker::dense
