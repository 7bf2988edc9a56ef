// The last tokens of a text, indexed to find where a suffix has occurred before, as LZ77 does.
#pragma once

#include <cstdint>
#include <vector>

#include "troupe/protocol/ids.hpp"

namespace troupe::scheduling {

/// It takes 12 bytes a token, and appending or searching takes constant time.
class token_window {
public:
  static constexpr std::int64_t capacity = 1 << 17;
  static constexpr std::int32_t shortest_match = 3;
  static constexpr std::int32_t longest_match = 32;

  /// The `length` tokens before `position` are a suffix of the text that was searched for.
  struct match {
    std::int64_t position = 0;
    std::int32_t length = 0;
  };

  void append(token_id token);

  /// Positions count from the first token that was ever appended.
  std::int64_t end() const { return end_; }
  bool holds(std::int64_t position) const {
    return position < end_ && position >= end_ - std::ssize(tokens_);
  }
  token_id at(std::int64_t position) const { return tokens_[position % capacity]; }

  /// The longest among the latest few occurrences of the end of `text`, which may be this window.
  /// A token follows it. Its length is 0 if there is none.
  match find_suffix_of(const token_window& text) const;
  /// The same among `count` positions from `first` on, where one token is enough. Of equals, the
  /// earliest.
  match find_suffix_among(const token_window& text, std::int64_t first, std::int32_t count) const;

private:
  std::int32_t length_matched(const token_window& text, std::int64_t position) const;
  /// The bucket of the `shortest_match` tokens of `text` before a position.
  std::size_t bucket_of(const token_window& text, std::int64_t position) const;
  void link(std::int64_t position);

  std::int64_t end_ = 0;
  std::vector<token_id> tokens_;  ///< A ring, like the next.
  // These hold the low bits of positions. A stale one is harmless, since matches are compared.
  std::vector<std::uint32_t> earlier_;  ///< The one before in the same bucket.
  std::vector<std::uint32_t> latest_ = std::vector<std::uint32_t>(1024);  ///< By bucket.
};

}  // namespace troupe::scheduling
