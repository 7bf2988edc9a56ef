// Regular expressions in JSON Schema's dialect, which is JavaScript's.
#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/schema/character_set.hpp"

namespace troupe::schema {

inline constexpr std::int64_t unbounded = std::numeric_limits<std::int32_t>::max();

/// How many characters, items or repeats there may be.
struct count_range {
  std::int64_t least = 0;
  std::int64_t most = unbounded;

  bool contains(std::int64_t count) const { return least <= count && count <= most; }
  bool is_any() const { return least == 0 && most == unbounded; }
};

/// Its message completes a sentence that starts with the expression's name.
struct regex_fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct regex_node {
  enum class kind : std::uint8_t { character, sequence, choice, repeat, start, end };

  regex_node::kind kind = kind::sequence;
  character_set characters;
  std::vector<regex_node> parts;  ///< A repeat has one.
  count_range repeats;
};

/// Throws `regex_fault` if it is malformed, or needs more than a finite automaton.
regex_node parse_regex(std::string_view pattern);

}  // namespace troupe::schema
