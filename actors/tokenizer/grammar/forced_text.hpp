// The text that a grammar leaves no choice about, as drafts.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/text/text_encoder.hpp"

namespace troupe::tokenizer {

/// A grammar is asked once for each stretch, however many tokens it takes to write it.
class forced_text {
public:
  bool is_used_up() const { return written_ >= text_.size(); }
  void reset(std::string text) {
    text_ = std::move(text);
    written_ = 0;
  }
  void advance(std::string_view token_bytes) { written_ += token_bytes.size(); }

  /// The first few tokens, but not the last of the stretch, which free text could lengthen.
  std::vector<token_id> tokens(const text_encoder& encoder) const {
    if (is_used_up()) {
      return {};
    }
    token_buffer encoded;
    encoder.encode_plain(std::string_view(text_).substr(written_, most_bytes), encoded);
    encoded.tokens.resize(std::max<std::size_t>(encoded.tokens.size(), 1) - 1);
    return std::move(encoded.tokens);
  }

private:
  static constexpr std::size_t most_bytes = 128;

  std::string text_;
  std::size_t written_ = 0;
};

}  // namespace troupe::tokenizer
