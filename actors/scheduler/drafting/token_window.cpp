#include "troupe/actors/scheduler/drafting/token_window.hpp"

#include <algorithm>
#include <utility>

namespace troupe::scheduling {
namespace {

constexpr std::int32_t most_candidates = 16;

}  // namespace

void token_window::append(token_id token) {
  if (end_ < capacity) {
    tokens_.push_back(token);
    earlier_.push_back(0);
  } else {
    tokens_[end_ % capacity] = token;
  }
  ++end_;
  if (tokens_.size() <= latest_.size()) {
    link(end_ - 1);
    return;
  }
  latest_.assign(std::min<std::size_t>(8 * latest_.size(), capacity), 0);
  for (std::int64_t position = 0; position < end_; ++position) {
    link(position);
  }
}

token_window::match token_window::find_suffix_of(const token_window& text) const {
  match best;
  if (text.end_ < shortest_match) {
    return best;
  }
  std::uint32_t low_bits = latest_[bucket_of(text, text.end_)];
  for (std::int32_t tried = 0; tried < most_candidates && best.length < longest_match; ++tried) {
    const std::int64_t position = end_ - (static_cast<std::uint32_t>(end_) - low_bits);
    if (!holds(position) || !holds(position - shortest_match)) {
      break;
    }
    const std::int32_t length = length_matched(text, position);
    best = length > std::max(best.length, shortest_match - 1) ? match{position, length} : best;
    low_bits = earlier_[position % capacity];
  }
  return best;
}

token_window::match token_window::find_suffix_among(const token_window& text, std::int64_t first,
                                                    std::int32_t count) const {
  match best;
  for (std::int64_t position = first; position < std::min(first + count, end_); ++position) {
    const std::int32_t length = length_matched(text, position);
    best = length > best.length ? match{position, length} : best;
  }
  return best;
}

std::int32_t token_window::length_matched(const token_window& text, std::int64_t position) const {
  std::int32_t length = 0;
  while (length < longest_match && holds(position - length - 1) &&
         text.holds(text.end_ - length - 1) &&
         at(position - length - 1) == text.at(text.end_ - length - 1)) {
    ++length;
  }
  return length;
}

std::size_t token_window::bucket_of(const token_window& text, std::int64_t position) const {
  std::uint64_t hash = 0;
  for (std::int64_t index = position - shortest_match; index < position; ++index) {
    hash = (hash + static_cast<std::uint32_t>(text.at(index))) * 0x9E3779B97F4A7C15;
  }
  return (hash >> 40U) & (latest_.size() - 1);
}

void token_window::link(std::int64_t position) {
  if (position >= shortest_match) {
    earlier_[position % capacity] =
        std::exchange(latest_[bucket_of(*this, position)], static_cast<std::uint32_t>(position));
  }
}

}  // namespace troupe::scheduling
