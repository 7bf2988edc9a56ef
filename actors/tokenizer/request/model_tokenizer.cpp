#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/request/validation.hpp"
#include "troupe/actors/tokenizer/text/tokenizer_files.hpp"
#include "troupe/config/support/json_syntax.hpp"
#include "troupe/config/support/text_file.hpp"

namespace troupe::tokenizer {
namespace {

namespace fs = std::filesystem;

constexpr auto ranks_file = "tiktoken.model";
constexpr auto pipeline_file = "tokenizer.json";
constexpr auto config_file = "tokenizer_config.json";
constexpr auto jinja_template_file = "chat_template.jinja";
constexpr auto json_template_file = "chat_template.json";

/// Also for a broken link, which is then reported by its name.
bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// Runs `read`, and puts `source` before the message of its failure.
template <class Read>
auto reading(const std::string& source, Read read) {
  try {
    return read();
  } catch (const failure& fault) {
    throw failure(errc::invalid_model, fmt::format("{}: {}", source, fault.what()));
  }
}

template <class Parse>
auto parse_file(const fs::path& path, Parse parse) {
  const auto text = read_text_file(path);
  return reading(path.string(), [&] { return parse(text); });
}

/// A template writes at least two tokens for a message or a call, and takes a kilobyte of memory to
/// do so. A chat with too many of them is refused before it is rendered.
void check_may_fit(const chat_prompt& chat, std::int64_t token_limit) {
  auto items = std::ssize(chat.messages);
  for (const auto& message : chat.messages) {
    items += std::ssize(message.tool_calls);
  }
  if (2 * items > token_limit) {
    throw failure(errc::context_overflow,
                  fmt::format("The input ({} messages and tool calls) is longer than the model's "
                              "context length.",
                              items),
                  "prompt");
  }
}

struct template_source {
  std::string name;  ///< For errors.
  std::string text;
};

template_source template_in(const fs::path& json_path, const tokenizer_config& contents) {
  const auto name = json_path.string() + ": chat_template";
  if (!contents.chat_template) {
    throw failure(errc::invalid_model, name + " is missing");
  }
  return {name, std::string(plain_text(*contents.chat_template, name))};
}

/// The file holds Jinja or, if its name ends in .json, an object with a `chat_template`.
template_source read_template(const fs::path& path) {
  if (path.extension() == ".json") {
    return template_in(path, parse_file(path, parse_tokenizer_config));
  }
  return {path.string(), read_text_file(path)};
}

std::optional<template_source> find_template(const fs::path& folder, const std::string& chosen_file,
                                             const tokenizer_config& config) {
  if (!chosen_file.empty()) {
    return read_template(chosen_file);
  }
  if (is_there(folder / jinja_template_file)) {
    return read_template(folder / jinja_template_file);
  }
  if (config.chat_template) {
    return template_in(folder / config_file, config);
  }
  if (is_there(folder / json_template_file)) {
    return read_template(folder / json_template_file);
  }
  return std::nullopt;
}

}  // namespace

model_tokenizer::model_tokenizer(const engine_options& options, const model_config& model)
    : vocab_size_(model.vocab_size), stop_tokens_(model.stop_tokens) {
  const fs::path beside_model = options.model_path;
  if (!options.tokenizer_path.empty()) {
    read_files(options.tokenizer_path, options.chat_template);
  } else if (options.load_format != load_format::dummy || !options.chat_template.empty() ||
             is_there(beside_model / ranks_file) || is_there(beside_model / pipeline_file)) {
    read_files(beside_model, options.chat_template);
  }
  std::sort(stop_tokens_.begin(), stop_tokens_.end());
  stop_tokens_.erase(std::unique(stop_tokens_.begin(), stop_tokens_.end()), stop_tokens_.end());
}

void model_tokenizer::read_files(const fs::path& folder, const std::string& template_file) {
  const bool is_kimis = is_there(folder / ranks_file);
  if (!is_kimis && !is_there(folder / pipeline_file)) {
    throw failure(errc::invalid_model, fmt::format("{} has neither {} nor {}", folder.string(),
                                                   pipeline_file, ranks_file));
  }
  const auto config = is_kimis || is_there(folder / config_file)
                          ? parse_file(folder / config_file, parse_tokenizer_config)
                          : tokenizer_config();
  if (is_kimis) {
    auto entries = parse_file(folder / ranks_file, parse_tiktoken_model);
    reading(fmt::format("{} and {}", (folder / ranks_file).string(), config_file),
            [&] { encoder_.emplace(make_kimi_encoder(std::move(entries), config, vocab_size_)); });
  } else {
    parse_file(folder / pipeline_file, [&](std::string_view json) {
      encoder_.emplace(parse_tokenizer_json(json, config, vocab_size_));
    });
  }
  if (const auto name = config.named_tokens.find("eos_token"); name != config.named_tokens.end()) {
    if (const auto eos = encoder_->words().find_marker(name->second)) {
      stop_tokens_.push_back(*eos);
    }
  }
  if (const auto source = find_template(folder, template_file, config)) {
    reading(source->name, [&] {
      // A template inside a JSON string would compile, and write its quotes and escapes.
      if (json::describe_syntax_error(source->text).empty()) {
        throw failure(errc::invalid_model, "it holds JSON, where Jinja is needed");
      }
      chat_.emplace(source->text, *encoder_, config.named_tokens);
    });
  }
}

encoded_prompt model_tokenizer::encode(const encode_prompt& request) const {
  if (const auto* given = std::get_if<token_prompt>(&request.prompt)) {
    check_token_ids(given->tokens, vocab_size_, "prompt");
    return {given->tokens};
  }
  token_buffer output;
  if (request.token_limit) {
    output.limit = *request.token_limit;
  }
  rendered_chat rendered;
  if (const auto* chat = std::get_if<chat_prompt>(&request.prompt)) {
    require_encoder("messages");
    if (!chat_) {
      throw failure(errc::invalid_request,
                    "this model has no chat template; send a raw prompt, or start the server with "
                    "--chat-template",
                    "messages");
    }
    check_chat(*chat, vocab_size_);
    if (request.token_limit) {
      check_may_fit(*chat, *request.token_limit);
    }
    rendered = chat_->render(*chat, output);
  } else if (const auto& raw = std::get<text_prompt>(request.prompt); raw.add_special_tokens) {
    require_encoder("prompt").encode_framed(raw.text, output);
  } else {
    require_encoder("prompt").encode_raw(raw.text, output);
  }
  const bool complete = !output.overflowed();
  return {std::move(output.tokens), complete, std::move(rendered.boundaries),
          std::move(rendered.reply)};
}

std::string model_tokenizer::decode(const detokenize_request& request) const {
  const auto& words = require_encoder("tokens").words();
  check_token_ids(request.tokens, vocab_size_, "tokens");
  std::int64_t bytes = 0;
  for (const auto token : request.tokens) {
    bytes += std::ssize(words.shown_bytes(token, request.skip_special_tokens));
  }
  if (request.max_bytes && bytes > *request.max_bytes) {
    throw failure(
        errc::invalid_request,
        fmt::format("these tokens spell {} bytes, and may spell at most {}; send fewer at a time",
                    bytes, *request.max_bytes),
        "tokens");
  }
  return words.decode(request.tokens, request.skip_special_tokens);
}

std::string_view model_tokenizer::shown_bytes(token_id token, bool skip_special) const {
  return encoder_ ? encoder_->words().shown_bytes(token, skip_special) : std::string_view();
}

spelled_token model_tokenizer::spell(token_id token) const {
  return {token, std::string(shown_bytes(token, false))};
}

spelled_score model_tokenizer::spell(const token_score& score) const {
  spelled_score spelled{{spell(score.actual.token), score.actual.logprob}};
  spelled.top.reserve(score.top.size());
  for (const auto& [token, logprob] : score.top) {
    spelled.top.push_back({spell(token), logprob});
  }
  return spelled;
}

std::unique_ptr<reply_parser> model_tokenizer::make_parser(const reply_rules& rules) const {
  return chat_ ? chat_->make_parser(rules) : nullptr;
}

const text_encoder& model_tokenizer::require_encoder(const char* field) const {
  if (!encoder_) {
    throw failure(errc::invalid_request,
                  "this model has no tokenizer files, so it serves token ids and no text", field);
  }
  return *encoder_;
}

}  // namespace troupe::tokenizer
