// Matches a row of tags at the start of a text that is still arriving.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"

namespace troupe::tokenizer {

/// Each step gives a new scan, so alternatives can share their start. A scan reads a bounded number
/// of bytes, so a parser that waits for its outcome holds back no more than that.
class tag_scan {
public:
  explicit tag_scan(std::string_view text) : rest_(text) {}

  bool is_match() const { return outcome_ == outcome::match; }
  /// The text ends before it shows whether it matches.
  bool is_open() const { return outcome_ == outcome::open; }

  /// Of a match: what follows it, and what `name` has read.
  std::string_view rest() const { return rest_; }
  std::string_view named() const { return name_; }

  tag_scan tag(std::string_view wanted) const {
    auto next = *this;
    if (is_match() && rest_.starts_with(wanted)) {
      next.rest_.remove_prefix(wanted.size());
    } else if (is_match()) {
      next.outcome_ = wanted.starts_with(rest_) ? outcome::open : outcome::mismatch;
    }
    return next;
  }

  tag_scan layout() const {
    auto next = *this;
    next.rest_ = skip_layout(rest_);
    return next;
  }

  /// The rest of a tag such as `<function=NAME>`. The name is not blank.
  tag_scan name() const {
    if (!is_match()) {
      return *this;
    }
    auto next = *this;
    const auto end = rest_.substr(0, most_name_bytes).find_first_of("<>");
    if (end == std::string_view::npos) {
      next.outcome_ = rest_.size() < most_name_bytes ? outcome::open : outcome::mismatch;
      return next;
    }
    next.name_ = trim_end(trim_start(rest_.substr(0, end)));
    next.rest_.remove_prefix(end + 1);
    return next.only_if(rest_[end] == '>' && !next.name_.empty());
  }

  /// Turns a match into a mismatch unless `holds`.
  tag_scan only_if(bool holds) const {
    auto next = *this;
    next.outcome_ = is_match() && !holds ? outcome::mismatch : outcome_;
    return next;
  }

  /// The first that matches, or else one that still may.
  static tag_scan any(std::initializer_list<tag_scan> scans) {
    return std::max(scans, [](const auto& a, const auto& b) { return a.outcome_ < b.outcome_; });
  }

private:
  enum class outcome : std::uint8_t { mismatch, open, match };
  static constexpr std::size_t most_name_bytes = 1024;

  std::string_view rest_;
  std::string_view name_;
  outcome outcome_ = outcome::match;
};

}  // namespace troupe::tokenizer
