// A model's vocabulary and chat format, together.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/tokenizer/chat/chat_format.hpp"
#include "troupe/config/engine_options.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/protocol/control.hpp"

namespace troupe::tokenizer {

/// The tokenizer and its helpers share one.
class model_tokenizer {
public:
  /// Reads the files, and throws `failure` naming the one that is missing or damaged. With
  /// `load_format::dummy` and no files there is no vocabulary: every token spells nothing.
  model_tokenizer(const engine_options& options, const model_config& model);
  model_tokenizer(const model_tokenizer&) = delete;  // The chat format points to the encoder.

  bool has_vocabulary() const { return encoder_.has_value(); }
  bool has_unknown_call_format() const {
    return chat_ && (tool_chat_ ? tool_chat_ : chat_)->has_unknown_call_format();
  }
  // These two need a vocabulary.
  const text_encoder& encoder() const { return encoder_.value(); }
  const vocabulary& words() const { return encoder().words(); }
  const reply_markup& markup() const { return markup_; }
  std::int32_t vocab_size() const { return vocab_size_; }
  /// The model's and the tokenizer's, ascending.
  const std::vector<token_id>& stop_tokens() const { return stop_tokens_; }

  // These two take a client's input, and throw `failure` if it is bad.
  encoded_prompt encode(const encode_prompt& request) const;
  std::string decode(const detokenize_request& request) const;

  /// The bytes that a token adds to a reply.
  std::string_view shown_bytes(token_id token, bool skip_special) const;
  spelled_token spell(token_id token) const;
  spelled_score spell(const token_score& score) const;

  /// The one part that changes. It has a lock of its own.
  call_memory& written_calls() const { return written_calls_; }

private:
  void read_files(const std::filesystem::path& folder, const engine_options& options);
  const text_encoder& require_encoder(const char* field) const;

  std::int32_t vocab_size_;
  std::vector<token_id> stop_tokens_;
  std::optional<text_encoder> encoder_;
  reply_markup markup_;
  std::optional<chat_format> chat_;       ///< Unset without a template.
  std::optional<chat_format> tool_chat_;  ///< For chats with tools, if they have their own.
  mutable call_memory written_calls_;
};

}  // namespace troupe::tokenizer
