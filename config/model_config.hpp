// What a model's config.json and generation_config.json say.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "troupe/protocol/geometry.hpp"
#include "troupe/protocol/option_values.hpp"
#include "troupe/protocol/sampling.hpp"

namespace troupe {

struct model_spec;

struct model_config {
  std::string model_type;
  std::vector<std::string> architectures;
  std::int32_t vocab_size = 0;
  std::int32_t max_context = 0;
  std::vector<token_id> stop_tokens;
  sampling_params default_sampling;
  std::shared_ptr<const model_spec> spec;  ///< Of the whole model.
};

/// Reads a model's folder. Throws `failure` naming the file and the field that is missing,
/// malformed or not supported.
model_config read_model_config(const std::filesystem::path& folder);

/// Throws `failure` if the weights cannot be quantised so while they load.
void check_quantization(const model_config& config, quantization wanted);

/// The cache's sizes on each of `tp_size` devices. Throws `failure` if they cannot divide the
/// model.
cache_geometry geometry_of(const model_config& config, std::int32_t tp_size);

}  // namespace troupe
