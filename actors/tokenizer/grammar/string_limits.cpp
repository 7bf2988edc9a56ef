#include "troupe/actors/tokenizer/grammar/string_limits.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "troupe/actors/tokenizer/schema/json_syntax_rules.hpp"

namespace troupe::tokenizer {
namespace {

bool starts_character(char byte) {
  return std::countl_one(static_cast<unsigned char>(byte)) != 1;
}

}  // namespace

void string_counter::read(std::string_view bytes) {
  for (const char byte : bytes) {
    if (read_byte(byte)) {
      *this = {};
    }
  }
}

std::int64_t string_counter::added_by(std::string_view bytes) const {
  auto next = *this;
  while (!bytes.empty() && !next.read_byte(bytes.front())) {
    bytes.remove_prefix(1);
  }
  return next.length_ - length_;
}

bool string_counter::read_byte(char byte) {
  const char before = std::exchange(last_, byte);
  if (std::exchange(is_escaped_, false)) {
    digits_ = byte == 'u' ? 4 : 0;
  } else if (byte == '"') {
    return true;
  } else if (digits_ > 0) {
    const bool is_high = (before == 'd' || before == 'D') &&
                         std::string_view("89abAB").find(byte) != std::string_view::npos;
    awaits_pair_ = --digits_ == 2 ? is_high : awaits_pair_;
  } else if (starts_character(byte)) {
    length_ += std::exchange(awaits_pair_, false) ? 0 : 1;
    is_escaped_ = byte == '\\';
    tail_ = std::max(std::countl_one(static_cast<unsigned char>(byte)) - 1, 0);
  } else {
    tail_ = std::max(tail_ - 1, 0);
  }
  return false;
}

string_limits::string_limits(const vocabulary& words, token_id size) : words_(words), size_(size) {
  for (token_id token = 0; token < size; ++token) {
    const std::string_view bytes = words[token].bytes;
    const auto added = static_cast<std::size_t>(string_counter().added_by(bytes));
    while (fitting_.size() <= added) {
      fitting_.emplace_back((size + 31) / 32);
    }
    set_allowed(fitting_[added], token, true);
    if (const auto quote = bytes.find('"');
        quote != std::string_view::npos &&
        std::ranges::count_if(bytes.substr(quote + 1), starts_character) > schema::least_flagged) {
      long_openers_.push_back(token);
    }
  }
  for (std::size_t left = 1; left < fitting_.size(); ++left) {
    std::ranges::transform(fitting_[left], fitting_[left - 1], fitting_[left].begin(),
                           std::bit_or());
  }
}

void string_limits::restrict(mask_words& mask, std::span<const std::int64_t> limits,
                             string_counter& at) const {
  // No string raises the last flag. Free text raises all, since it admits any token.
  if (limits.empty() || is_allowed(mask, size_ + schema::length_flags - 1)) {
    at.limit_ = schema::unbounded;
    return;
  }
  for (const token_id token : long_openers_) {
    set_allowed(mask, token, false);
  }
  if (!at.is_inside_character()) {
    at.limit_ = schema::unbounded;
    for (token_id flag = 0; flag < std::ssize(limits); ++flag) {
      at.limit_ = is_allowed(mask, size_ + flag) ? std::min(at.limit_, limits[flag]) : at.limit_;
    }
  }
  // Inside a character no flag shows. If that is the string's first, any limit may be its own.
  const auto limit = at.limit_ >= 0 ? at.limit_ : std::ranges::min(limits);
  const auto left = std::max<std::int64_t>(limit - at.length_, 0);
  if (at.is_inside_character()) {
    for (token_id token = 0; token < size_; ++token) {
      if (is_allowed(mask, token) && at.added_by(words_[token].bytes) > left) {
        set_allowed(mask, token, false);
      }
    }
  } else if (left < std::ssize(fitting_)) {
    std::transform(fitting_[left].begin(), fitting_[left].end(), mask.begin(), mask.begin(),
                   std::bit_and());
  }
}

}  // namespace troupe::tokenizer
