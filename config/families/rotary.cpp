#include "troupe/config/families/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <fmt/core.h>

namespace troupe::families {
namespace {

/// Older files keep a parameter at the top or in `rope_scaling`, newer ones in `rope_parameters`.
/// Users who switch on YaRN add `rope_scaling` to either kind of file, so it comes first.
std::string rotary_field(const json_file& file, std::string_view name) {
  for (const auto* section : {"rope_scaling.", "rope_parameters.", ""}) {
    if (auto field = fmt::format("{}{}", section, name); file.has(field)) {
      return field;
    }
  }
  return fmt::format("{}.{}", file.has("rope_scaling") ? "rope_scaling" : "rope_parameters", name);
}

/// `type` is the older name, and yields to `rope_type` beside it.
std::string_view type_field(const json_file& file) {
  for (const auto* field :
       {"rope_scaling.rope_type", "rope_scaling.type", "rope_parameters.rope_type"}) {
    if (file.has(field)) {
      return field;
    }
  }
  return "rope_parameters.type";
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

/// YaRN slows the same kinds of pairs, but blends them by their index, and sharpens attention.
rotary_spec stretch_as_yarn(std::vector<double> frequencies, double theta, const json_file& file) {
  const double factor = read_rotary_number(file, "factor");
  const double length = read_rotary_number(file, "original_max_position_embeddings",
                                           file.find<float>({"max_position_embeddings"}));
  for (const auto* name : {"mscale", "mscale_all_dim"}) {
    if (const auto field = rotary_field(file, name); file.has(field)) {
      file.reject(field, "is set, but only attention_factor is supported");
    }
  }
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(length / (times * 2 * std::numbers::pi)) / std::log(theta);
  };
  double low = pair_that_turns(read_rotary_number(file, "beta_fast", 32.0F));
  double high = pair_that_turns(read_rotary_number(file, "beta_slow", 1.0F));
  if (file.find<bool>({rotary_field(file, "truncate")}).value_or(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::max(std::min(high, 2 * pairs - 1), low + 0.001);
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    const double slowed = std::clamp((static_cast<double>(pair) - low) / (high - low), 0.0, 1.0);
    frequencies[pair] *= std::lerp(1.0, 1 / factor, slowed);
  }
  const auto usual_factor = static_cast<float>(1 + 0.1 * std::log(std::max(factor, 1.0)));
  return {.frequencies = {frequencies.begin(), frequencies.end()},
          .factor = static_cast<float>(read_rotary_number(file, "attention_factor", usual_factor)),
          .context = static_cast<std::int32_t>(std::min<double>(factor * length, 1 << 24))};
}

}  // namespace

rotary_spec read_rotary(const json_file& file, std::int32_t head_size,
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
  const auto field = type_field(file);
  const auto type = file.find<std::string>({field}).value_or("default");
  if (type == "yarn") {
    return stretch_as_yarn(std::move(frequencies), theta, file);
  }
  if (type == "llama3") {
    stretch_as_llama3(frequencies, file);
  } else if (type != "default") {
    file.reject(field, fmt::format("is {}, but only default, llama3 and yarn are supported", type));
  }
  return {.frequencies = {frequencies.begin(), frequencies.end()}};
}

}  // namespace troupe::families
