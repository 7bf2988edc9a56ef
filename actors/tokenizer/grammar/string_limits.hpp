// Enforces the `maxLength` of JSON strings on top of xgrammar's masks.
//
// xgrammar takes milliseconds for a mask near such a limit. So the rules leave the string unbounded
// and only raise a flag inside it (`json_syntax_rules`), and its characters are counted here.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/text/vocabulary.hpp"

namespace troupe::tokenizer {

using mask_words = std::vector<std::uint32_t>;

inline bool is_allowed(const mask_words& mask, token_id token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}

inline void set_allowed(mask_words& mask, token_id token, bool allowed) {
  const auto bit = 1U << (token % 32);
  mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

/// Counts the characters since a reply's last quote, as a JSON string would decode them.
class string_counter {
public:
  void read(std::string_view bytes);
  /// The characters that `bytes` would begin before the string ends.
  std::int64_t added_by(std::string_view bytes) const;

private:
  friend class string_limits;

  /// Returns whether it was a quote that opens or closes a string.
  bool read_byte(char byte);
  bool is_inside_character() const { return is_escaped_ || awaits_pair_ || digits_ + tail_ > 0; }

  std::int64_t length_ = 0;
  std::int64_t limit_ = -1;  ///< As the flags last showed it. Negative until they have.
  std::int32_t digits_ = 0;  ///< Of a `\u`, still to come.
  std::int32_t tail_ = 0;    ///< Bytes of UTF-8 still to come.
  bool is_escaped_ = false;
  bool awaits_pair_ = false;  ///< The second half of a surrogate pair is to come.
  char last_ = 0;
};

class string_limits {
public:
  /// `words` outlive this. The flags are the ids from `size`, the model's count of tokens, on.
  string_limits(const vocabulary& words, token_id size);

  /// Reads the flags in `mask`, which stand for `limits`, and forbids what would not fit.
  void restrict(mask_words& mask, std::span<const std::int64_t> limits, string_counter& at) const;

private:
  const vocabulary& words_;
  token_id size_;
  std::vector<mask_words> fitting_;     ///< By the characters left. With more, every token fits.
  std::vector<token_id> long_openers_;  ///< They could start a string and overrun it at once.
};

}  // namespace troupe::tokenizer
