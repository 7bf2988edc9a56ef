#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

namespace troupe::tokenizer {

inline constexpr std::string_view ascii_spaces = " \t\r\n";

inline std::string_view trim_start(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(ascii_spaces)));
}

/// Drops the white space between two tags of a format. A run of over 256 bytes is no layout, and
/// its rest stays: a parser that waited for its end would read it again with every token.
inline std::string_view skip_layout(std::string_view text) {
  const auto start = text.substr(0, 256);
  return text.substr(start.size() - trim_start(start).size());
}

inline std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(ascii_spaces) + 1);
}

/// Passes text on, but holds white space back until more follows. What lies next to a marker is
/// layout, which the template writes again.
class trimmed_stream {
public:
  /// Returns the text to pass on.
  std::string push(std::string_view text) {
    text = drops_spaces_ ? trim_start(text) : text;
    const auto solid = trim_end(text);
    std::string passed;
    if (!solid.empty()) {
      passed = flush().append(solid);
      drops_spaces_ = false;
    }
    held_ += text.substr(solid.size());
    return passed;
  }

  /// Drops the white space that is held, and that which comes next.
  void trim_here() {
    held_.clear();
    drops_spaces_ = true;
  }

  std::string flush() { return std::exchange(held_, {}); }

private:
  std::string held_;
  bool drops_spaces_ = false;
};

}  // namespace troupe::tokenizer
