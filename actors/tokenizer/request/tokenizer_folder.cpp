#include "troupe/actors/tokenizer/request/tokenizer_folder.hpp"

#include "troupe/config/support/json_syntax.hpp"

namespace troupe::tokenizer {
namespace {

namespace fs = std::filesystem;

constexpr auto jinja_template_file = "chat_template.jinja";
constexpr auto tool_template_file = "additional_chat_templates/tool_use.jinja";
constexpr auto json_template_file = "chat_template.json";

template_source checked(std::string name, std::string_view text) {
  // A template inside a JSON string would compile, and write its quotes and escapes.
  if (json::describe_syntax_error(text).empty()) {
    throw failure(errc::invalid_model, name + ": it holds JSON, where Jinja is needed");
  }
  return {std::move(name), std::string(text)};
}

chat_templates templates_in(const fs::path& json_path, const tokenizer_config& contents) {
  const auto name = json_path.string() + ": chat_template";
  if (!contents.chat_template) {
    throw failure(errc::invalid_model, name + " is missing");
  }
  chat_templates found{checked(name, plain_text(*contents.chat_template, name))};
  if (const auto& text = contents.tool_use_template) {
    found.with_tools = checked(name + " tool_use", plain_text(*text, name + " tool_use"));
  }
  return found;
}

/// The file holds Jinja or, if its name ends in .json, an object with a `chat_template`.
chat_templates read_templates(const fs::path& path) {
  if (path.extension() == ".json") {
    return templates_in(path, parse_file(path, parse_tokenizer_config));
  }
  return {checked(path.string(), read_text_file(path))};
}

}  // namespace

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

chat_templates find_templates(const fs::path& folder, const std::string& chosen_file,
                              const tokenizer_config& config) {
  if (!chosen_file.empty()) {
    return read_templates(chosen_file);
  }
  chat_templates found;
  if (is_there(folder / jinja_template_file)) {
    found = read_templates(folder / jinja_template_file);
  } else if (config.chat_template) {
    found = templates_in(folder / tokenizer_config_file, config);
  } else if (is_there(folder / json_template_file)) {
    found = read_templates(folder / json_template_file);
  }
  if (is_there(folder / tool_template_file)) {
    found.with_tools = read_templates(folder / tool_template_file).usual;
  }
  return found;
}

}  // namespace troupe::tokenizer
