#pragma once

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

namespace troupe::schema {

/// A set of Unicode code points.
class character_set {
public:
  using range = std::pair<char32_t, char32_t>;  ///< Both ends are in it.

  static constexpr char32_t last_character = 0x10FFFF;

  character_set() = default;
  character_set(std::initializer_list<range> ranges) {
    for (const auto& each : ranges) {
      add(each);
    }
  }

  static character_set of(char32_t character) { return {range(character, character)}; }
  static character_set all() { return {range(0, last_character)}; }

  /// Ascending, and apart from each other.
  const std::vector<range>& ranges() const { return ranges_; }
  bool empty() const { return ranges_.empty(); }
  bool contains(char32_t character) const {
    return std::ranges::any_of(
        ranges_, [&](range each) { return each.first <= character && character <= each.second; });
  }

  character_set& operator+=(const character_set& other) {
    for (const auto& each : other.ranges_) {
      add(each);
    }
    return *this;
  }

  character_set complement() const {
    character_set others;
    char32_t next = 0;
    for (const auto& [first, last] : ranges_) {
      if (first > next) {
        others.ranges_.emplace_back(next, first - 1);
      }
      next = last + 1;
    }
    if (next <= last_character) {
      others.ranges_.emplace_back(next, last_character);
    }
    return others;
  }

  character_set without(const character_set& other) const {
    return (complement() += other).complement();
  }

private:
  void add(range added) {
    auto first = std::ranges::partition_point(
        ranges_, [&](range each) { return each.second + 1 < added.first; });
    auto end = first;
    for (; end != ranges_.end() && end->first <= added.second + 1; ++end) {
      added = {std::min(added.first, end->first), std::max(added.second, end->second)};
    }
    ranges_.insert(ranges_.erase(first, end), added);
  }

  std::vector<range> ranges_;
};

}  // namespace troupe::schema
