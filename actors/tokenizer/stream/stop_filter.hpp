// Finds stop strings in text as it streams.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/protocol/generation.hpp"

namespace troupe::tokenizer {

/// Follows how many bytes of one stop string end the text, by Knuth, Morris and Pratt's method.
/// Its table only grows as far as the text has matched, so a long string costs nothing up front.
class stop_matcher {
public:
  /// `stop` outlives the matcher.
  explicit stop_matcher(std::string_view stop) : stop_(stop) {}

  void read(char byte);
  void reset() { matched_ = 0; }

  std::string_view stop() const { return stop_; }
  std::size_t matched() const { return matched_; }

private:
  std::size_t advance(std::size_t matched, char byte) const;

  std::string_view stop_;
  std::size_t matched_ = 0;
  /// At `n - 1`, the length of the longest shorter prefix that ends the prefix of `n` bytes.
  std::vector<std::uint32_t> fallback_;
};

/// Passes text on, but holds back an end that may turn out to start a stop string. The string that
/// is complete first wins, and among those the longest, so the split of the text does not matter.
class stop_filter {
public:
  /// `stop` outlives the filter.
  explicit stop_filter(const stop_conditions& stop);

  /// Returns the text that is safe to send. Unless `armed`, a string that ends in `text` is passed
  /// on like other text. Once one has been found, the rest is dropped.
  std::string push(std::string_view text, bool armed);

  /// Returns what is held. A string cannot span this point.
  std::string flush();

  const std::optional<std::string>& found() const { return found_; }

private:
  std::vector<stop_matcher> matchers_;
  bool keep_stop_text_;
  std::string held_;
  std::optional<std::string> found_;
};

}  // namespace troupe::tokenizer
