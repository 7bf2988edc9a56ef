// Turns a JSON schema into rules that admit only values which fit it.
//
// xgrammar has a converter of its own, but that passes keywords over without a word, lets raw
// control characters into strings that have a length, and admits no escapes in them.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/schema/json_syntax_rules.hpp"
#include "troupe/actors/tokenizer/schema/schema_document.hpp"

namespace troupe::schema {

/// How the members of an object are written.
struct object_syntax {
  phrase opening;
  phrase separator;
  phrase closing;
  phrase empty;  ///< The whole of an object without members.
  std::function<phrase(std::string_view name, const conjunction& wanted)> member;
  /// A member of any name, where the schema lists none. Unset, it is written as in JSON.
  std::function<phrase(const conjunction& wanted)> unlisted_member;
};

/// Its methods throw `unenforceable`. The rules that they return are complete.
class schema_rules {
public:
  /// `rules` and `json` outlive this.
  schema_rules(rule_set& rules, json_syntax_rules& json, value schema, bool is_strict)
      : rules_(rules), json_(json), document_(std::move(schema), is_strict) {}

  conjunction root() const { return {{document_.root()}}; }
  bool admits(const conjunction& wanted, const value& constant) {
    return document_.admits(wanted, constant);
  }

  rule json_value(const conjunction& wanted);
  /// The objects that fit the whole schema.
  rule json_object() { return object(json_object_syntax()); }
  rule object(const object_syntax& syntax);
  /// The strings that fit, without quotes or escapes, then a line break and `end_tag`.
  rule bare_string(const conjunction& wanted, std::string_view end_tag);

private:
  /// The rule is written later, so that no chain of references deepens the stack.
  rule value_rule(const conjunction& wanted);
  void write_unwritten();
  void write_alternative(rule owner, const conjunction& plain);
  rule number(const conjunction& plain, bool is_integer);
  rule string(const conjunction& plain);
  /// Unset if it has no `pattern` or `format` to enforce.
  std::optional<rule> patterned(const conjunction& plain, spelling style, const phrase& ending);
  rule with_length(const conjunction& plain, const std::function<rule(count_range)>& write);
  rule array(const conjunction& plain);

  // In object_rules.cpp.
  object_syntax json_object_syntax();
  rule members(const conjunction& plain, const object_syntax& syntax);
  std::optional<phrase> unlisted_member(const conjunction& plain, const object_syntax& syntax);

  rule_set& rules_;
  json_syntax_rules& json_;
  schema_document document_;
  std::map<std::vector<const void*>, rule> by_schemas_;
  std::map<std::vector<const void*>, rule> by_alternative_;
  std::map<const automaton*, rule> strings_by_pattern_;  ///< Those without a length.
  value::list made_up_;  ///< Schemas that are not the document's. The maps know them by address.
  std::deque<std::pair<rule, conjunction>> unwritten_;
};

}  // namespace troupe::schema
