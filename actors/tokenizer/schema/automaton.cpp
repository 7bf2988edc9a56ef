#include "troupe/actors/tokenizer/schema/automaton.hpp"

#include <set>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/support/utf8.hpp"

namespace troupe::schema {

using node_kind = enum regex_node::kind;

automaton::automaton(std::string_view pattern, match_scope scope) {
  const regex_node any_character{node_kind::character, character_set::all()};
  const count_range margin{.most = scope == match_scope::anywhere ? unbounded : 0};
  const state after = build_repeat(any_character, margin, add({node_kind::choice}));
  start_ = build_repeat(any_character, margin, build(parse_regex(pattern), after));
}

std::int64_t automaton::size() const {
  return std::ranges::count(nodes_, node_kind::character, &node::kind);
}

automaton::state automaton::add(node added) {
  if (nodes_.size() == max_states) {
    throw regex_fault(
        fmt::format("has more than {} parts once its counts are written out", max_states));
  }
  nodes_.push_back(std::move(added));
  return static_cast<state>(nodes_.size()) - 1;
}

automaton::state automaton::build(const regex_node& part, state next) {
  switch (part.kind) {
    case node_kind::sequence:
      for (auto each = part.parts.rbegin(); each != part.parts.rend(); ++each) {
        next = build(*each, next);
      }
      return next;
    case node_kind::choice: {
      node fork{node_kind::choice};
      for (const auto& option : part.parts) {
        fork.next.push_back(build(option, next));
      }
      return add(std::move(fork));
    }
    case node_kind::repeat:
      return build_repeat(part.parts.front(), part.repeats, next);
    default:
      return add({part.kind, part.characters, {next}});
  }
}

automaton::state automaton::build_repeat(const regex_node& part, count_range repeats, state next) {
  state first = next;
  if (repeats.most == unbounded) {
    first = add({node_kind::choice, {}, {next}});
    const state again = build(part, first);
    nodes_[first].next.push_back(again);
    if (repeats.least > 0) {
      first = again;
      --repeats.least;
    }
  } else {
    for (auto spare = repeats.most - repeats.least; spare > 0; --spare) {
      first = add({node_kind::choice, {}, {next, build(part, first)}});
    }
  }
  for (; repeats.least > 0; --repeats.least) {
    first = build(part, first);
  }
  return first;
}

automaton::options automaton::options_at(state from, bool is_at_start) const {
  options found;
  using place = std::pair<state, bool>;  // And whether the way to it has passed a `$`.
  std::set<place> reached;
  for (std::vector<place> open{{from, false}}; !open.empty();) {
    const auto [at, is_at_end] = open.back();
    open.pop_back();
    if (!reached.emplace(at, is_at_end).second) {
      continue;
    }
    found.may_end = found.may_end || at == accepting;
    const node& here = nodes_[at];
    if (here.kind == node_kind::character) {
      if (!is_at_end) {
        found.transitions.push_back({&here.characters, here.next.front()});
      }
    } else if (here.kind != node_kind::start || is_at_start) {
      for (const state next : here.next) {
        open.emplace_back(next, is_at_end || here.kind == node_kind::end);
      }
    }
  }
  return found;
}

bool automaton::matches(std::string_view text) const {
  std::set current{start_};
  const bool is_empty = text.empty();
  for (bool is_at_start = true; !text.empty(); is_at_start = false) {
    const char32_t character = take_character(text);
    for (const state from : std::exchange(current, {})) {
      for (const auto& [on, to] : options_at(from, is_at_start).transitions) {
        if (on->contains(character)) {
          current.insert(to);
        }
      }
    }
  }
  return std::ranges::any_of(current, [&](state at) { return options_at(at, is_empty).may_end; });
}

}  // namespace troupe::schema
