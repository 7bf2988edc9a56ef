// A regular expression as a nondeterministic finite automaton.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/schema/regex_syntax.hpp"

namespace troupe::schema {

enum class match_scope : std::uint8_t { whole, anywhere };

class automaton {
public:
  using state = std::int32_t;

  /// About one for each character of the expression, with its counts written out.
  static constexpr std::int32_t max_states = 1 << 16;

  struct transition {
    const character_set* on = nullptr;
    state to = 0;
  };

  struct options {
    std::vector<transition> transitions;
    bool may_end = false;
  };

  /// Throws `regex_fault`.
  automaton(std::string_view pattern, match_scope scope);

  state start() const { return start_; }
  /// How many states a character leads to.
  std::int64_t size() const;
  /// `is_at_start` says that no character has been read yet.
  options options_at(state from, bool is_at_start) const;
  bool matches(std::string_view text) const;

private:
  /// A character, an anchor, or a choice between the states in `next`.
  struct node {
    enum regex_node::kind kind;
    character_set characters;
    std::vector<state> next;
  };

  static constexpr state accepting = 0;

  state add(node added);
  /// Returns the state from which `part` leads to `next`.
  state build(const regex_node& part, state next);
  state build_repeat(const regex_node& part, count_range repeats, state next);

  std::vector<node> nodes_;
  state start_ = accepting;
};

}  // namespace troupe::schema
