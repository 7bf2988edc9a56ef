#include "troupe/config/model_config.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "troupe/config/support/json_file.hpp"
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

decltype(model_config::family) read_family(std::string_view type, const json_file& file,
                                           const json_file& text) {
  if (type == "kimi_linear") {
    return read_kimi_linear_config(file);
  }
  if (type == "llama") {
    return read_llama_config(file);
  }
  if (type == "qwen3_5" || type == "qwen3_5_text") {
    return read_qwen3_5_config(file, text);
  }
  file.reject("model_type",
              fmt::format("is {}, but only kimi_linear, llama and qwen3_5 are supported", type));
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
  for (const auto* part : {&file, &text}) {
    if (part->has("quantization_config")) {
      part->reject("quantization_config", "is set, but quantised weights are not supported");
    }
  }
  config.family = read_family(config.model_type, file, text);
  config.architectures =
      file.find<std::vector<std::string>>({"architectures"}).value_or(std::vector<std::string>{});
  config.vocab_size = text.get_between({"vocab_size"}, 2, 1 << 20);
  config.max_context =
      text.get_between({"model_max_length", "max_position_embeddings"}, 2, 1 << 24);
  add_stop_tokens(file, config);
  add_stop_tokens(text, config);

  if (const auto path = folder / "generation_config.json"; std::filesystem::exists(path)) {
    const json_file generation(path);
    add_stop_tokens(generation, config);
    config.default_sampling = read_default_sampling(generation);
  }
  return config;
}

cache_geometry geometry_of(const model_config& config, std::int32_t tp_size) {
  return std::visit([&](const auto& family) { return geometry_of(family, tp_size); },
                    config.family);
}

}  // namespace troupe
