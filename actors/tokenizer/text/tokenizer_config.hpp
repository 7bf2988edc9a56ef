// tokenizer_config.json, which lies beside either kind of vocabulary.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "troupe/actors/tokenizer/text/vocabulary.hpp"

namespace troupe::tokenizer {

struct tokenizer_config {
  std::map<token_id, vocabulary_entry> added_tokens;
  /// The names of the tokens that have a role, under keys such as `eos_token`.
  std::map<std::string, std::string> named_tokens;
  std::optional<std::string> chat_template;  ///< Of several, the one called `default`.
};

/// Throws `failure` with the fault; the caller knows the file's name.
tokenizer_config parse_tokenizer_config(std::string_view text);

}  // namespace troupe::tokenizer
