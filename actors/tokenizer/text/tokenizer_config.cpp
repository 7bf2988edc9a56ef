#include "troupe/actors/tokenizer/text/tokenizer_config.hpp"

#include <utility>

#include <fmt/core.h>
#include <simdjson.h>

#include "troupe/config/support/python_json.hpp"
#include "troupe/protocol/error.hpp"

namespace troupe::tokenizer {
namespace {

using field = simdjson::simdjson_result<simdjson::dom::element>;

[[noreturn]] void refuse(const std::string& fault) {
  throw failure(errc::invalid_model, fault);
}

std::string text_or_empty(field value) {
  std::string_view text;
  return value.get(text) == simdjson::SUCCESS ? std::string(text) : std::string();
}

/// A token is given as its name, or as an object with the name in `content`. Empty if neither.
std::string token_name(field token) {
  return text_or_empty(token.is_object() ? token["content"] : token);
}

std::map<token_id, vocabulary_entry> read_added_tokens(simdjson::dom::object added) {
  std::map<token_id, vocabulary_entry> tokens;
  for (const auto [key, token] : added) {
    const auto id = parse_token_id(key);
    auto name = token_name(simdjson::dom::element(token));
    if (!id || name.empty()) {
      refuse("added_tokens_decoder must map token ids to objects with a content");
    }
    bool flag = false;
    const bool special = token["special"].get(flag) == simdjson::SUCCESS && flag;
    tokens[*id] = {std::move(name), special ? token_kind::special : token_kind::marker};
  }
  return tokens;
}

std::string read_chat_template(field given) {
  if (simdjson::dom::array templates; given.get(templates) == simdjson::SUCCESS) {
    for (const auto named : templates) {
      if (text_or_empty(named["name"]) == "default") {
        return text_or_empty(named["template"]);
      }
    }
  }
  return text_or_empty(given);
}

}  // namespace

tokenizer_config parse_tokenizer_config(std::string_view json) {
  simdjson::dom::parser parser;
  simdjson::dom::object root;
  const simdjson::padded_string padded(standard_json(json));
  if (const auto fault = parser.parse(padded).get(root)) {
    refuse(fmt::format("it is not a JSON object ({})", simdjson::error_message(fault)));
  }
  tokenizer_config config{.chat_template = read_chat_template(root["chat_template"])};
  if (simdjson::dom::object added; root["added_tokens_decoder"].get(added) == simdjson::SUCCESS) {
    config.added_tokens = read_added_tokens(added);
  }
  for (const auto* role : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                           "cls_token", "mask_token"}) {
    if (auto name = token_name(root[role]); !name.empty()) {
      config.named_tokens[role] = std::move(name);
    }
  }
  return config;
}

}  // namespace troupe::tokenizer
