// Guesses how a sequence goes on, from where its last tokens have occurred before: in itself, or in
// earlier replies.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "troupe/actors/scheduler/drafting/token_window.hpp"

namespace troupe::scheduling {

/// How often the token after a match has lately been right. Every generated token tells, so
/// learning this costs no draft.
class match_odds {
public:
  struct kind {
    std::int32_t length = 0;
    bool follows_edit = false;  ///< It was found just after a long match had ended.
  };

  match_odds();

  float of(kind match) const { return rates_[index_of(match)]; }
  void observe(kind match, bool was_right);

private:
  static constexpr std::size_t lengths = token_window::longest_match + 1;

  static std::size_t index_of(kind match);

  std::array<float, 2 * lengths> rates_{};
};

/// Tokens that may come next, each with its chance if those before it are right.
struct guess {
  std::vector<token_id> tokens;
  std::vector<float> chances;
};

class suffix_guesser {
public:
  /// Stands between two replies.
  static constexpr token_id separator = -1;

  /// `replies` may be null, and may grow.
  explicit suffix_guesser(std::shared_ptr<const token_window> replies)
      : replies_(std::move(replies)) {}

  /// Takes in a piece of the prompt.
  void skim(std::span<const token_id> tokens);
  /// Takes in a generated token, and tells `odds` whether it was the guess.
  void read(token_id token, match_odds& odds);

  guess next(std::int32_t most_tokens, const match_odds& odds) const;

private:
  /// Where a long match went wrong. A text that is being edited soon goes on near there.
  struct edit {
    std::int64_t position = 0;
    bool is_in_replies = false;
    std::int32_t tokens_left = 0;  ///< For so many more, the edit counts as under way.
  };

  const token_window& window(bool is_replies) const { return is_replies ? *replies_ : own_; }
  const token_window& source() const { return window(is_in_replies_); }
  void search();
  void take_if_longer(token_window::match found, bool is_in_replies);

  token_window own_;
  std::shared_ptr<const token_window> replies_;
  token_window::match match_;
  bool is_in_replies_ = false;
  bool follows_edit_ = false;
  edit edit_;
};

}  // namespace troupe::scheduling
