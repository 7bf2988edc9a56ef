// The readers of a tokenizer's files. Each throws `failure` with the part that is malformed or not
// supported; the caller knows the file's name.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "troupe/actors/tokenizer/text/text_encoder.hpp"

namespace troupe::tokenizer {

/// tokenizer_config.json, which lies beside either kind of vocabulary.
struct tokenizer_config {
  std::map<token_id, vocabulary_entry> added_tokens;
  /// The names of the tokens that have a role, under keys such as `eos_token`.
  std::map<std::string, std::string> named_tokens;
  std::optional<std::string> chat_template;  ///< Of several, the one called `default`.
  std::optional<std::string> tool_use_template;
};

tokenizer_config parse_tokenizer_config(std::string_view text);

/// The tokenizer.json of Hugging Face's `tokenizers`, where it describes byte-level BPE. `config`
/// may add tokens that the file lacks. Other ids below `vocab_size` spell nothing.
text_encoder parse_tokenizer_json(std::string_view text, const tokenizer_config& config,
                                  std::int32_t vocab_size);

/// Kimi's longest has 256.
inline constexpr std::size_t max_token_bytes = 1024;

/// Reads Kimi's tiktoken.model, lines of `base64(bytes) rank`, and returns the tokens by rank.
std::vector<vocabulary_entry> parse_tiktoken_model(std::string_view contents);

/// The markers follow the ordinary tokens, up to `vocab_size`. One that `config` does not name is
/// `<|reserved_token_ID|>`.
text_encoder make_kimi_encoder(std::vector<vocabulary_entry> entries,
                               const tokenizer_config& config, std::int32_t vocab_size);

}  // namespace troupe::tokenizer
