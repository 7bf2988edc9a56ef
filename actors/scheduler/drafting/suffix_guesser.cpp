#include "troupe/actors/scheduler/drafting/suffix_guesser.hpp"

#include <algorithm>
#include <utility>

namespace troupe::scheduling {
namespace {

/// Before anything is known, a match of this length is right half of the time.
constexpr float even_length = 4;
constexpr float learning_rate = 1.0F / 64;

}  // namespace

match_odds::match_odds() {
  for (std::size_t index = 0; index < rates_.size(); ++index) {
    const auto length = static_cast<float>(index);
    rates_[index] = length * length / (length * length + even_length * even_length);
  }
}

void match_odds::observe(std::int32_t length, bool was_right) {
  float& rate = rates_[index_of(length)];
  rate += learning_rate * ((was_right ? 1.0F : 0.0F) - rate);
}

std::size_t match_odds::index_of(std::int32_t length) {
  return std::min(length, token_window::longest_match);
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
    odds.observe(match_.length, was_right);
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
    found.chances.push_back(odds.of(match_.length + at));
  }
  return found;
}

/// A match is followed for as long as it is right, unless a longer one turns up.
void suffix_guesser::search() {
  for (const token_window* window : {&std::as_const(own_), replies_.get()}) {
    if (window == nullptr || match_.length >= token_window::longest_match) {
      return;
    }
    if (const auto found = window->find_suffix_of(own_); found.length > match_.length) {
      match_ = found;
      is_in_replies_ = window != &own_;
    }
  }
}

}  // namespace troupe::scheduling
