// Guesses how a sequence goes on, from where its last tokens have occurred before: in itself, or in
// earlier replies.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "troupe/actors/scheduler/drafting/token_window.hpp"

namespace troupe::scheduling {

/// How often the token after a match of some length has lately been right. Every generated token
/// tells, so learning this costs no draft.
class match_odds {
public:
  match_odds();

  float of(std::int32_t length) const { return rates_[index_of(length)]; }
  void observe(std::int32_t length, bool was_right);

private:
  static std::size_t index_of(std::int32_t length);

  std::array<float, token_window::longest_match + 1> rates_{};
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
  const token_window& source() const { return is_in_replies_ ? *replies_ : own_; }
  void search();

  token_window own_;
  std::shared_ptr<const token_window> replies_;
  token_window::match match_;
  bool is_in_replies_ = false;
};

}  // namespace troupe::scheduling
