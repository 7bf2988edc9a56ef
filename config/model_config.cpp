#include "troupe/config/model_config.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "troupe/config/families/families.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe {
namespace {

void add_stop_tokens(const json_file& file, model_config& config) {
  const auto listed = file.find<std::vector<token_id>>({"eos_token_id"});
  for (const token_id token : listed.value_or(std::vector<token_id>{})) {
    if (token < 0 || token >= config.vocab_size) {
      file.reject("eos_token_id", fmt::format("has {}, which is not in the vocabulary", token));
    }
    if (std::count(config.stop_tokens.begin(), config.stop_tokens.end(), token) == 0) {
      config.stop_tokens.push_back(token);
    }
  }
}

sampling_params read_default_sampling(const json_file& file) {
  const auto read = [&](std::string_view field, float neutral, float most) {
    const float value = file.find<float>({field}).value_or(neutral);
    if (value < 0 || value > most) {
      file.reject(field, fmt::format("is {}, but must be from 0 to {}", value, most));
    }
    return value;
  };
  for (const auto* field : {"top_p", "repetition_penalty"}) {
    if (file.find<float>({field}) == 0.0F) {
      file.reject(field, "must be above 0");
    }
  }
  const bool samples = file.find<bool>({"do_sample"}).value_or(true);
  return {.temperature = samples ? read("temperature", 1, 100) : 0,
          .top_k = std::max(file.find<std::int32_t>({"top_k"}).value_or(0), 0),
          .top_p = read("top_p", 1, 1),
          .min_p = read("min_p", 0, 1),
          .repetition_penalty = read("repetition_penalty", 1, 2)};
}

families::description& family_of(const std::string& type, const json_file& file) {
  std::vector<std::string_view> known;
  for (const auto& [name, describe] : families::by_model_type) {
    if (name == type) {
      return *describe;
    }
    known.push_back(name);
  }
  file.reject("model_type",
              fmt::format("is {}, but only these are supported: {}", type, fmt::join(known, ", ")));
}

}  // namespace

model_config read_model_config(const std::filesystem::path& folder) {
  if (!std::filesystem::is_directory(folder)) {
    throw failure(errc::invalid_model,
                  fmt::format("the model path '{}' is not a folder", folder.string()));
  }
  const json_file file(folder / "config.json");
  model_config config;
  config.model_type = file.get<std::string>({"model_type"});
  // A model that also takes images keeps the fields of its text model apart.
  const json_file text(folder / "config.json", file.has("text_config") ? "text_config" : "");
  auto spec = family_of(config.model_type, file)(file, text);
  spec.tensors.quantization = read_quantization(folder, file, text);
  if (spec.draft_head) {
    spec.draft_head->layer.tensors.quantization = spec.tensors.quantization;
  }
  config.spec = std::make_shared<model_spec>(std::move(spec));
  config.architectures =
      file.find<std::vector<std::string>>({"architectures"}).value_or(std::vector<std::string>{});
  config.vocab_size = config.spec->vocabulary;
  config.max_context =
      std::max(text.get_between({"model_max_length", "max_position_embeddings"}, 2, 1 << 24),
               config.spec->rotary.context);
  add_stop_tokens(file, config);
  add_stop_tokens(text, config);

  if (const auto path = folder / "generation_config.json"; std::filesystem::exists(path)) {
    const json_file generation(path);
    add_stop_tokens(generation, config);
    config.default_sampling = read_default_sampling(generation);
  }
  return config;
}

void check_quantization(const model_config& config, quantization wanted) {
  for (const auto& scheme : config.spec->tensors.quantization.schemes) {
    if (wanted == quantization::fp8 && !scheme.is_fp8()) {
      throw failure(
          errc::invalid_options,
          "quantization is fp8, but the model's weights have 4 bits already; leave the option out");
    }
  }
}

cache_geometry geometry_of(const model_config& config, std::int32_t tp_size) {
  return geometry_of(shard_of(*config.spec, {0, tp_size}));
}

}  // namespace troupe
