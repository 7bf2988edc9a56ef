#include "troupe/actors/tokenizer/stream/stop_filter.hpp"

#include <algorithm>
#include <utility>

namespace troupe::tokenizer {

void stop_matcher::read(char byte) {
  matched_ = advance(matched_, byte);
  if (matched_ > fallback_.size()) {
    fallback_.push_back(fallback_.empty() ? 0 : advance(fallback_.back(), byte));
  }
}

std::size_t stop_matcher::advance(std::size_t matched, char byte) const {
  while (matched > 0 && (matched == stop_.size() || stop_[matched] != byte)) {
    matched = fallback_[matched - 1];
  }
  return stop_[matched] == byte ? matched + 1 : 0;
}

stop_filter::stop_filter(const stop_conditions& stop)
    : matchers_(stop.strings.begin(), stop.strings.end()), keep_stop_text_(stop.keep_stop_text) {
  if (stop.shared_strings) {
    for (const auto& string : *stop.shared_strings) {
      matchers_.emplace_back(string);
    }
  }
}

std::string stop_filter::push(std::string_view text, bool armed) {
  if (found_) {
    return {};
  }
  for (const char byte : text) {
    held_ += byte;
    for (auto& matcher : matchers_) {
      matcher.read(byte);
      const auto stop = matcher.stop();
      if (armed && matcher.matched() == stop.size() && (!found_ || stop.size() > found_->size())) {
        found_ = stop;
      }
    }
    if (found_) {
      held_.resize(held_.size() - (keep_stop_text_ ? 0 : found_->size()));
      return flush();
    }
  }
  std::size_t doubtful = 0;
  for (const auto& matcher : matchers_) {
    doubtful = std::max(doubtful, matcher.matched());
  }
  auto safe = held_.substr(0, held_.size() - doubtful);
  held_.erase(0, safe.size());
  return safe;
}

std::string stop_filter::flush() {
  for (auto& matcher : matchers_) {
    matcher.reset();
  }
  return std::exchange(held_, {});
}

}  // namespace troupe::tokenizer
