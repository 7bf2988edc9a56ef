// Finds and reads the files of a tokenizer. Each failure names its file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"
#include "troupe/config/support/text_file.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {

inline constexpr auto tokenizer_config_file = "tokenizer_config.json";

/// Also for a broken link, which is then reported by its name.
bool is_there(const std::filesystem::path& path);

/// Runs `read`, and puts `source` before the message of its failure.
template <class Read>
auto reading(const std::string& source, Read read) {
  try {
    return read();
  } catch (const failure& fault) {
    throw failure(errc::invalid_model, source + ": " + fault.what());
  }
}

template <class Parse>
auto parse_file(const std::filesystem::path& path, Parse parse) {
  const auto text = read_text_file(path);
  return reading(path.string(), [&] { return parse(text); });
}

struct template_source {
  std::string name;  ///< For errors.
  std::string text;
};

struct chat_templates {
  std::optional<template_source> usual;
  std::optional<template_source> with_tools;  ///< The one that transformers calls `tool_use`.
};

/// Those in `chosen_file` or, if that is empty, those that transformers would take.
chat_templates find_templates(const std::filesystem::path& folder, const std::string& chosen_file,
                              const tokenizer_config& config);

}  // namespace troupe::tokenizer
