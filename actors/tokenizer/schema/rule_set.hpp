// A context-free grammar that is being built, and its text in xgrammar's EBNF.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/protocol/ids.hpp"

namespace troupe::schema {

using rule = strong_id<struct rule_tag, std::int32_t>;

/// A row of symbols. The empty one matches the empty text.
struct phrase {
  phrase() = default;
  phrase(rule named);  // NOLINT(google-explicit-constructor)
  /// `text` is EBNF that names no rule but those in `needed`.
  explicit phrase(std::string text, std::vector<rule> needed = {})
      : ebnf(std::move(text)), needs(std::move(needed)) {}

  std::string ebnf;
  std::vector<rule> needs;  ///< It matches nothing unless each of these matches something.
};

phrase operator+(phrase left, const phrase& right);
phrase literal(std::string_view text);
phrase token(token_id id);
/// Any number of tokens that are not among `excluded`, which is not empty.
phrase tokens_but(const std::vector<token_id>& excluded);
/// Any text in which `excluded` does not occur.
phrase text_without(std::string_view excluded);
/// Any text, in which `sequel` must follow each `trigger`. Without `repeats` the first ends it.
phrase text_with(std::string_view trigger, rule sequel, bool repeats);

/// Rules may refer to each other in any order. An alternative that can never be completed is left
/// out, so that a reply cannot be led into it.
class rule_set {
public:
  rule add(std::initializer_list<phrase> alternatives = {});
  void allow(rule owner, phrase alternative);
  /// Such as "max_chars=8".
  void set_option(rule owner, std::string option);
  /// What always follows the rule. It lets xgrammar decide more tokens ahead of time.
  void set_lookahead(rule owner, std::string ebnf);

  /// Whether it matches anything, by the alternatives so far.
  bool is_productive(rule owner) const { return rules_.at(owner.value()).is_productive; }
  /// `root` must be productive.
  std::string to_ebnf(rule root) const;

private:
  struct production {
    rule owner;
    phrase body;
    std::size_t unmet_needs = 0;
  };

  struct definition {
    std::vector<std::size_t> productions;
    std::vector<std::size_t> waiting;  ///< Productions that need it, until it is productive.
    bool is_productive = false;
    std::string option;
    std::string lookahead;
  };

  void mark_productive(rule first);

  std::vector<definition> rules_;
  std::vector<production> productions_;
};

}  // namespace troupe::schema
