#include "troupe/actors/scheduler/drafting/suffix_guesser.hpp"

#include <algorithm>
#include <utility>

namespace troupe::scheduling {
namespace {

/// Before anything is known, a match of this length is right half of the time.
constexpr float even_length = 4;
constexpr float even_length_after_edit = 0.75F;
constexpr float learning_rate = 1.0F / 64;

/// The end of a match this long is taken for an edit, which may put in or leave out so many tokens.
constexpr std::int32_t least_copied_tokens = 8;
constexpr std::int32_t most_edited_tokens = 16;

}  // namespace

match_odds::match_odds() {
  for (const bool follows_edit : {false, true}) {
    const float even = follows_edit ? even_length_after_edit : even_length;
    for (std::int32_t length = 1; length <= token_window::longest_match; ++length) {
      const auto square = static_cast<float>(length * length);
      rates_[index_of({length, follows_edit})] = square / (square + even * even);
    }
  }
}

void match_odds::observe(kind match, bool was_right) {
  float& rate = rates_[index_of(match)];
  rate += learning_rate * ((was_right ? 1.0F : 0.0F) - rate);
}

std::size_t match_odds::index_of(kind match) {
  return (match.follows_edit ? lengths : 0) + std::min(match.length, token_window::longest_match);
}

void suffix_guesser::skim(std::span<const token_id> tokens) {
  for (const token_id token : tokens) {
    own_.append(token);
  }
  match_ = {};
  search();
}

void suffix_guesser::read(token_id token, match_odds& odds) {
  bool was_right = false;
  if (match_.length > 0 && source().holds(match_.position)) {
    was_right = source().at(match_.position) == token;
    odds.observe({match_.length, follows_edit_}, was_right);
  }
  edit_.tokens_left = std::max(edit_.tokens_left - 1, 0);
  if (!was_right && match_.length >= least_copied_tokens) {
    edit_ = {match_.position, is_in_replies_, most_edited_tokens};
  }
  own_.append(token);
  match_ = was_right ? token_window::match{match_.position + 1, match_.length + 1}
                     : token_window::match{};
  search();
}

// A match that runs into the end of the sequence goes on in its own guesses, as a repetition does.
guess suffix_guesser::next(std::int32_t most_tokens, const match_odds& odds) const {
  guess found;
  for (std::int32_t at = 0; match_.length > 0 && at < most_tokens; ++at) {
    const std::int64_t position = match_.position + at;
    const bool repeats = !is_in_replies_ && position >= own_.end();
    if (!repeats && (!source().holds(position) || source().at(position) == separator)) {
      break;
    }
    found.tokens.push_back(repeats ? found.tokens[position - own_.end()] : source().at(position));
    found.chances.push_back(odds.of({match_.length + at, follows_edit_}));
  }
  return found;
}

/// A match is followed for as long as it is right, unless a longer one turns up.
void suffix_guesser::search() {
  if (match_.length >= token_window::longest_match) {
    return;
  }
  if (edit_.tokens_left > 0) {
    const token_window& edited = window(edit_.is_in_replies);
    take_if_longer(edited.find_suffix_among(own_, edit_.position + 1, most_edited_tokens),
                   edit_.is_in_replies);
  }
  take_if_longer(own_.find_suffix_of(own_), false);
  if (replies_) {
    take_if_longer(replies_->find_suffix_of(own_), true);
  }
}

void suffix_guesser::take_if_longer(token_window::match found, bool is_in_replies) {
  if (found.length > match_.length) {
    match_ = found;
    is_in_replies_ = is_in_replies;
    follows_edit_ = edit_.tokens_left > 0;
  }
}

}  // namespace troupe::scheduling
