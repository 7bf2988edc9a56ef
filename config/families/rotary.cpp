#include "troupe/config/families/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

namespace troupe::families {
namespace {

/// Older files keep a parameter at the top or in `rope_scaling`, newer ones in `rope_parameters`.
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

}  // namespace

std::vector<float> read_rotary_frequencies(const json_file& file, std::int32_t head_size,
                                           std::optional<float> usual_share) {
  const double share = read_rotary_number(file, "partial_rotary_factor", usual_share.value_or(1));
  if (usual_share ? share > 1 || std::fmod(share * head_size, 16) != 0 : share != 1) {
    file.reject(rotary_field(file, "partial_rotary_factor"),
                usual_share ? "must turn a multiple of 16 of a head's channels" : "must be 1");
  }
  const auto pairs = static_cast<std::int32_t>(share * head_size) / 2;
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

}  // namespace troupe::families
