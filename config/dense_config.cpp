#include "troupe/config/dense_config.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include <fmt/core.h>

#include "troupe/config/support/json_file.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

constexpr std::int32_t most_heads = 256;

/// Where the file keeps a parameter of the rotary positions, which depends on its age.
std::string rotary_field(const json_file& file, std::string_view name) {
  const auto nested =
      fmt::format("{}.{}", file.has("rope_scaling") ? "rope_scaling" : "rope_parameters", name);
  return file.has(nested) || !file.has(name) ? nested : std::string(name);
}

double read_rotary_number(const json_file& file, std::string_view name,
                          std::optional<float> usual = std::nullopt) {
  const auto field = rotary_field(file, name);
  const float value = usual && !file.has(field) ? *usual : file.get<float>({field});
  if (value <= 0) {
    file.reject(field, "must be positive");
  }
  return value;
}

/// Llama 3.1 slows the pairs that turned less than `low_freq_factor` times in its first context
/// length, leaves those that turned more than `high_freq_factor` times, and blends the others.
void stretch_as_llama3(std::vector<double>& frequencies, const json_file& file) {
  const double factor = read_rotary_number(file, "factor");
  const double length = read_rotary_number(file, "original_max_position_embeddings");
  const double few = read_rotary_number(file, "low_freq_factor");
  const double many = read_rotary_number(file, "high_freq_factor");
  if (many <= few) {
    file.reject(rotary_field(file, "high_freq_factor"), "must be above low_freq_factor");
  }
  for (double& frequency : frequencies) {
    const double turns = length * frequency / (2 * std::numbers::pi);
    frequency *= std::lerp(1 / factor, 1.0, std::clamp((turns - few) / (many - few), 0.0, 1.0));
  }
}

std::vector<float> read_rotary_frequencies(const json_file& file, std::int32_t pairs) {
  const double theta = read_rotary_number(file, "rope_theta", 10'000.0F);
  std::vector<double> frequencies(pairs);
  for (std::int32_t pair = 0; pair < pairs; ++pair) {
    frequencies[pair] = std::pow(theta, -static_cast<double>(pair) / pairs);
  }
  const auto newer = rotary_field(file, "rope_type");
  const auto field = file.has(newer) ? newer : rotary_field(file, "type");
  const auto type = file.find<std::string>({field}).value_or("default");
  if (type == "llama3") {
    stretch_as_llama3(frequencies, file);
  } else if (type != "default") {
    file.reject(field, fmt::format("is {}, but only default and llama3 are supported", type));
  }
  return {frequencies.begin(), frequencies.end()};
}

/// Reads a number of key heads, which must divide the `heads` that share them.
std::int32_t read_key_heads(const json_file& file, std::string_view field, std::int32_t heads) {
  const auto key_heads = file.get_between({field}, 1, heads);
  if (heads % key_heads != 0) {
    file.reject(field, fmt::format("is {}, which does not divide {} heads", key_heads, heads));
  }
  return key_heads;
}

/// All but the rotary frequencies, for a model whose every layer attends.
dense_config read_shared_fields(const json_file& file) {
  file.expect<std::string>({"hidden_act"}, "silu");
  file.expect({"attention_bias", "mlp_bias", "rope_interleaved"}, false);
  dense_config config;
  config.layers.assign(file.get_between({"num_hidden_layers"}, 1, 1024), mixer_kind::attention);
  config.hidden_size = read_width(file, "hidden_size");
  config.mlp_size = read_width(file, "intermediate_size");
  config.heads = file.get_between({"num_attention_heads"}, 1, most_heads);
  config.key_heads = file.has("num_key_value_heads")
                         ? read_key_heads(file, "num_key_value_heads", config.heads)
                         : config.heads;
  config.head_size =
      file.find<std::int32_t>({"head_dim"}).value_or(config.hidden_size / config.heads);
  if (config.head_size != 64 && config.head_size != 128 && config.head_size != 256) {
    file.reject("head_dim",
                fmt::format("is {}, but only 64, 128 and 256 are supported", config.head_size));
  }
  config.norm_epsilon = read_norm_epsilon(file);
  config.tied_embeddings = file.find<bool>({"tie_word_embeddings"}).value_or(false);
  return config;
}

void mark_recurrent_layers(std::vector<mixer_kind>& layers, const json_file& file) {
  const auto listed =
      read_layer_words(file, "layer_types", layers.size(), "linear_attention", "full_attention");
  const auto interval = !listed && file.has("full_attention_interval")
                            ? file.get_between({"full_attention_interval"}, 1, 1024)
                            : 4;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const bool attends = listed ? (*listed)[index] : (index + 1) % interval == 0;
    layers[index] = attends ? mixer_kind::attention : mixer_kind::recurrent;
  }
  if (std::count(layers.begin(), layers.end(), mixer_kind::attention) == 0) {
    file.reject("layer_types", "has no full attention layer, and one is needed");
  }
}

}  // namespace

llama_config read_llama_config(const json_file& file) {
  llama_config config{read_shared_fields(file)};
  if (read_rotary_number(file, "partial_rotary_factor", 1.0F) != 1) {
    file.reject(rotary_field(file, "partial_rotary_factor"), "must be 1");
  }
  config.rotary_frequencies = read_rotary_frequencies(file, config.head_size / 2);
  return config;
}

qwen3_5_config read_qwen3_5_config(const json_file& file, const json_file& text) {
  text.expect({"attn_output_gate"}, true);
  if (text.find<std::string>({"output_gate_type"}) != "swish") {  // The same function.
    text.expect({"output_gate_type"}, std::string("silu"));
  }
  text.expect({"linear_key_head_dim", "linear_value_head_dim"}, 128);
  text.expect({"linear_conv_kernel_dim"}, 4);
  qwen3_5_config config{read_shared_fields(text)};
  mark_recurrent_layers(config.layers, text);
  config.delta_heads = text.get_between({"linear_num_value_heads"}, 1, most_heads);
  config.delta_key_heads = read_key_heads(text, "linear_num_key_heads", config.delta_heads);
  config.tied_embeddings =
      file.find<bool>({"tie_word_embeddings"}).value_or(config.tied_embeddings);

  // Text has one position on all three axes of M-RoPE, so its sections make no difference.
  const double turned = config.head_size * read_rotary_number(text, "partial_rotary_factor", 0.25F);
  if (turned > config.head_size || std::fmod(turned, 16) != 0) {
    text.reject(rotary_field(text, "partial_rotary_factor"),
                "must turn a multiple of 16 of a head's channels");
  }
  config.rotary_frequencies = read_rotary_frequencies(text, static_cast<std::int32_t>(turned) / 2);
  return config;
}

dense_config share_of(dense_config config, std::int32_t tp_size) {
  const auto require = [&](bool holds, std::string_view problem) {
    if (!holds) {
      throw failure(errc::invalid_options, fmt::format("a tp-size of {} {}", tp_size, problem));
    }
  };
  require(tp_size >= 1 && config.heads % tp_size == 0 &&
              (config.key_heads % tp_size == 0 || tp_size % config.key_heads == 0),
          fmt::format("does not divide the model's {} query and {} key heads", config.heads,
                      config.key_heads));
  require(config.delta_key_heads % tp_size == 0,
          fmt::format("does not divide the model's {} DeltaNet key heads", config.delta_key_heads));
  require(config.mlp_size % (8 * tp_size) == 0,
          "does not cut the model's MLPs into multiples of 8");
  for (auto* size :
       {&config.heads, &config.delta_heads, &config.delta_key_heads, &config.mlp_size}) {
    *size /= tp_size;
  }
  config.key_heads = std::max(config.key_heads / tp_size, 1);
  return config;
}

cache_geometry geometry_of(const dense_config& config, std::int32_t tp_size) {
  constexpr std::int64_t bf16_bytes = 2;
  const auto share = share_of(config, tp_size);
  cache_geometry geometry;
  for (const auto mixer : share.layers) {
    if (mixer == mixer_kind::attention) {
      geometry.token_bytes += 2 * bf16_bytes * share.key_heads * share.head_size;
    } else {
      geometry.state_bytes += delta_state_bytes(share.delta_heads);
    }
  }
  return geometry;
}

}  // namespace troupe
