// Qwen3.5's text model: gated DeltaNet, and in some layers attention with normed heads and a gate.
#include "troupe/actors/worker/models/dense_families.hpp"

namespace troupe::worker::dense {
namespace {

using namespace kernels;

/// The checkpoint holds w, and the norm multiplies by 1 + w.
tensor_part centered_norm(const std::string& layer, std::int32_t size) {
  auto part = norm_tensor(layer, size);
  part.offset = 1;
  return part;
}

void declare(weight_table& table, const qwen3_5_config& config, model_shard shard,
             const std::string& prefix, attention_block& block) {
  const auto width = config.heads * config.head_size;
  const auto heads = config.heads / shard.ranks;
  // Each head's query is followed by its gate.
  const auto both =
      linear_tensor(prefix + "q_proj", 2 * width, config.hidden_size).row_shard(shard);
  std::vector<tensor_part> in;
  const auto add_halves = [&](std::int32_t half) {
    for (std::int32_t head = 0; head < heads; ++head) {
      in.push_back(both.row_shard(2 * head + half, 2 * heads));
    }
  };
  add_halves(0);
  in.push_back(key_head_tensor(prefix + "k_proj", config, shard));
  in.push_back(key_head_tensor(prefix + "v_proj", config, shard));
  add_halves(1);
  table.add(block.in, std::move(in));
  table.add(block.query_norm, {centered_norm(prefix + "q_norm", config.head_size)});
  table.add(block.key_norm, {centered_norm(prefix + "k_norm", config.head_size)});
  table.add(block.out, {output_tensor(prefix + "o_proj", config, width, shard)});
}

void declare(weight_table& table, const qwen3_5_config& config, model_shard shard,
             const std::string& prefix, delta_block& block) {
  const auto hidden = config.hidden_size;
  const auto heads = config.delta_heads;
  const auto width = heads * kda_head_size;
  const auto key_width = config.delta_key_heads * kda_head_size;
  const auto channels = 2 * key_width + width;
  const auto cut_qkv = [&](const tensor_part& whole) {
    return std::vector{whole.row_run(0, key_width).row_shard(shard),
                       whole.row_run(key_width, key_width).row_shard(shard),
                       whole.row_run(2 * key_width, width).row_shard(shard)};
  };
  auto in = cut_qkv(linear_tensor(prefix + "in_proj_qkv", channels, hidden));
  in.push_back(linear_tensor(prefix + "in_proj_z", width, hidden).row_shard(shard));
  in.push_back(linear_tensor(prefix + "in_proj_a", heads, hidden).row_shard(shard));
  in.push_back(linear_tensor(prefix + "in_proj_b", heads, hidden).row_shard(shard));
  table.add(block.in, std::move(in));

  block.core = {.rule = delta_rule::gated,
                .heads = heads / shard.ranks,
                .group = heads / config.delta_key_heads,
                .norm_epsilon = config.norm_epsilon};
  table.add(block.core.conv, cut_qkv({.name = prefix + "conv1d.weight",
                                      .rows = {channels},
                                      .columns = {kda_conv_width},
                                      .deviation = 0.5F}));
  const tensor_part a_log{.name = prefix + "A_log", .rows = {heads}, .deviation = 1};
  const tensor_part dt_bias{
      .name = prefix + "dt_bias", .rows = {heads}, .mean = -4, .deviation = 2};
  table.add(block.core.a_log, {a_log.row_shard(shard)});
  table.add(block.core.dt_bias, {dt_bias.row_shard(shard)});
  table.add(block.core.norm, {norm_tensor(prefix + "norm", kda_head_size)});
  table.add(block.out, {output_tensor(prefix + "out_proj", config, width, shard)});
}

}  // namespace

weight_table declare_weights(const qwen3_5_config& config, std::int32_t vocabulary,
                             model_shard shard, weights& into) {
  const trunk_names names{"model.language_model.", centered_norm};
  auto table = declare_trunk(config, vocabulary, shard, names, into);
  table.allow_prefix(names.prefix, "model.");  // A checkpoint of the text model alone.
  table.allow_unused("model.visual.");
  table.allow_unused("mtp.");
  std::int32_t attention_layers = 0;
  std::int32_t delta_layers = 0;
  for (std::size_t index = 0; index < into.layers.size(); ++index) {
    auto& mixer = into.layers[index].mixer;
    if (config.layers[index] == mixer_kind::attention) {
      declare(table, config, shard, names.of_layer(index) + "self_attn.",
              mixer.emplace<attention_block>(attention_block{attention_layers++}));
    } else {
      declare(table, config, shard, names.of_layer(index) + "linear_attn.",
              mixer.emplace<delta_block>(delta_block{delta_layers++}));
    }
  }
  return table;
}

}  // namespace troupe::worker::dense
