#include "troupe/config/kimi_linear_config.hpp"

#include <algorithm>
#include <string>

#include <fmt/core.h>

#include "troupe/config/support/json_file.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

constexpr std::int32_t kda_head_size = 128;
constexpr std::int32_t conv_width = 4;
constexpr std::int32_t latent_size = 512;
constexpr std::int32_t shared_key_size = 64;

void refuse_other_computations(const json_file& file) {
  // Later Kimi models call themselves kimi_linear too; these fields give them away.
  for (const std::string field :
       {"gate_lower_bound", "use_full_rank_gate", "mla_use_output_gate", "attn_res_block_size",
        "routed_expert_hidden_size", "q_lora_rank"}) {
    if (file.has(field) || file.has("linear_attn_config." + field)) {
      file.reject(field, "is set, which describes a model that is not supported");
    }
  }
  file.expect<std::string>({"hidden_act"}, "silu");
  file.expect<std::string>({"moe_router_activation_func"}, "sigmoid");
  file.expect({"mla_use_nope"}, true);
  file.expect({"attention_bias"}, false);
  file.expect({"num_expert_group", "n_group"}, 1);
  file.expect({"moe_layer_freq"}, 1);
  file.expect({"linear_attn_config.head_dim", "linear_head_dim"}, kda_head_size);
  file.expect({"linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"}, conv_width);
  file.expect({"kv_lora_rank"}, latent_size);
  file.expect({"qk_rope_head_dim"}, shared_key_size);
  file.expect({"qk_nope_head_dim", "v_head_dim"}, 128);
}

std::vector<bool> read_attention_layers(const json_file& file, std::int32_t layers) {
  if (auto listed =
          read_layer_words(file, "layer_types", layers, "linear_attention", "full_attention")) {
    return *listed;
  }
  const auto kda = file.get<std::vector<std::int32_t>>({"linear_attn_config.kda_layers"});
  const auto mla = file.get<std::vector<std::int32_t>>({"linear_attn_config.full_attn_layers"});
  std::vector<bool> is_attention;
  for (std::int32_t number = 1; number <= layers; ++number) {  // These lists count from 1.
    is_attention.push_back(std::count(mla.begin(), mla.end(), number) > 0);
    if (is_attention.back() == (std::count(kda.begin(), kda.end(), number) > 0)) {
      file.reject("linear_attn_config",
                  fmt::format("must list layer {} in kda_layers or in full_attn_layers", number));
    }
  }
  return is_attention;
}

std::vector<kimi_linear_config::layer> read_layers(const json_file& file) {
  const auto count = file.get_between({"num_hidden_layers"}, 1, 1024);
  const auto is_attention = read_attention_layers(file, count);
  if (std::count(is_attention.begin(), is_attention.end(), true) == 0) {
    file.reject("linear_attn_config", "lists no full attention layer, and one is needed");
  }
  const auto is_sparse = read_layer_words(file, "mlp_layer_types", count, "dense", "sparse");
  const auto dense_layers = is_sparse ? 0 : file.get<std::int32_t>({"first_k_dense_replace"});
  std::vector<kimi_linear_config::layer> layers(count);
  for (std::int32_t index = 0; index < count; ++index) {
    layers[index] = {is_attention[index] ? mixer_kind::attention : mixer_kind::recurrent,
                     is_sparse ? (*is_sparse)[index] : index >= dense_layers};
  }
  return layers;
}

}  // namespace

kimi_linear_config read_kimi_linear_config(const json_file& file) {
  refuse_other_computations(file);
  kimi_linear_config config;
  config.layers = read_layers(file);
  config.hidden_size = read_width(file, "hidden_size");
  config.mlp_size = read_width(file, "intermediate_size");
  config.kda_heads = file.get_between({"linear_attn_config.num_heads", "linear_num_heads"}, 1, 256);
  config.mla_heads = file.get_between({"num_attention_heads"}, 1, 256);
  file.expect({"num_key_value_heads"}, config.mla_heads);
  config.experts = file.get_between({"num_experts", "num_local_experts"}, 1, 1024);
  config.experts_per_token = file.get_between({"num_experts_per_token", "num_experts_per_tok"}, 1,
                                              std::min(config.experts, 24));
  config.shared_experts = file.get_between({"num_shared_experts", "n_shared_experts"}, 0, 8);
  config.expert_size = read_width(file, "moe_intermediate_size");
  config.renormalize_routing = file.get<bool>({"moe_renormalize", "norm_topk_prob"});
  config.routed_scale = file.get<float>({"routed_scaling_factor"});
  config.norm_epsilon = read_norm_epsilon(file);
  config.tied_embeddings = file.find<bool>({"tie_word_embeddings"}).value_or(false);
  return config;
}

cache_geometry geometry_of(const kimi_linear_config& config, std::int32_t tp_size) {
  if (tp_size < 1 || config.kda_heads % tp_size != 0 || config.mla_heads % tp_size != 0) {
    throw failure(errc::invalid_options,
                  fmt::format("a tp-size of {} does not divide the model's {} KDA and {} MLA heads",
                              tp_size, config.kda_heads, config.mla_heads));
  }
  if (config.mlp_size % (8 * tp_size) != 0 || config.expert_size % (8 * tp_size) != 0) {
    throw failure(
        errc::invalid_options,
        fmt::format("a tp-size of {} does not cut the model's MLPs into multiples of 8", tp_size));
  }
  constexpr std::int64_t bf16_bytes = 2;
  cache_geometry geometry;
  for (const auto& layer : config.layers) {
    if (layer.mixer == mixer_kind::attention) {
      geometry.token_bytes += (latent_size + shared_key_size) * bf16_bytes;  // On every rank.
    } else {
      geometry.state_bytes += delta_state_bytes(config.kda_heads / tp_size);
    }
  }
  return geometry;
}

}  // namespace troupe
