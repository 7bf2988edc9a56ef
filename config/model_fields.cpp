#include "troupe/config/model_fields.hpp"

#include <algorithm>
#include <string>

#include <fmt/core.h>

#include "troupe/config/support/json_file.hpp"

namespace troupe {

std::int32_t read_width(const json_file& file, std::string_view field) {
  const auto width = file.get_between({field}, 8, 1 << 17);
  if (width % 8 != 0) {
    file.reject(field, fmt::format("is {}, but must be a multiple of 8", width));
  }
  return width;
}

float read_norm_epsilon(const json_file& file) {
  const auto epsilon = file.get<float>({"rms_norm_eps"});
  if (epsilon <= 0) {
    file.reject("rms_norm_eps", "must be positive");
  }
  return epsilon;
}

std::optional<std::vector<bool>> read_layer_words(const json_file& file, std::string_view field,
                                                  std::size_t layers, std::string_view first,
                                                  std::string_view second) {
  const auto words = file.find<std::vector<std::string>>({field});
  if (!words) {
    return std::nullopt;
  }
  const auto known = [&](const std::string& word) { return word == first || word == second; };
  if (words->size() != layers || !std::all_of(words->begin(), words->end(), known)) {
    file.reject(field, fmt::format("must have {} entries, each {} or {}", layers, first, second));
  }
  std::vector<bool> is_second;
  for (const auto& word : *words) {
    is_second.push_back(word == second);
  }
  return is_second;
}

std::int64_t delta_state_bytes(std::int32_t heads) {
  constexpr std::int64_t head_size = 128;
  constexpr std::int64_t matrix_bytes = head_size * head_size * 4;
  constexpr std::int64_t history_bytes = 3 * (3 * head_size) * 2;  // Three rows of q, k and v.
  return heads * (matrix_bytes + history_bytes);
}

}  // namespace troupe
