// One JSON schema with its references and its logic resolved.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/schema/automaton.hpp"
#include "troupe/actors/tokenizer/schema/conjunction.hpp"

namespace troupe::schema {

/// Its message names the keyword.
struct unenforceable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class schema_document {
public:
  /// Ways to choose among the `anyOf`s and `oneOf`s that apply to one value.
  static constexpr std::size_t max_alternatives = 16384;

  schema_document(value root, bool is_strict);

  const value& root() const { return root_; }
  bool is_strict() const { return is_strict_; }

  /// Throws `unenforceable` if the document is strict. Otherwise the caller passes the keyword
  /// over.
  void cannot_enforce(std::string_view keyword, std::string_view reason) const;

  void check_is_schema(const value& given) const;

  /// A value fits `wanted` if it fits the own keywords of any of these.
  std::vector<conjunction> alternatives(const conjunction& wanted);

  /// What a member of an object must fit.
  conjunction property(const conjunction& object, std::string_view name);

  /// Null if it cannot be enforced.
  const automaton* pattern(const value& given, std::string_view keyword);

  bool admits(const conjunction& wanted, const value& constant);
  /// Whether it fits one of `alternatives`, `const` and `enum` aside.
  bool fits(const conjunction& plain, const value& constant);

private:
  struct branch;

  /// With `is_exact` false, what only removes values is left out.
  std::vector<branch> expand(branch start, bool is_exact);
  void absorb(branch& into, const value& schema, bool is_exact);
  void check_keywords(const value& schema) const;
  void find_bases(const value& part, value base);
  value follow(const value& reference, const value& holder) const;
  /// False if that cannot be shown within `depth` levels of required members.
  bool is_surely_empty(branch start, std::int32_t depth);

  value root_;
  bool is_strict_;
  /// For a schema with a `$ref`, the nearest one around it that has an `$id`.
  std::map<const void*, value> nested_bases_;
  std::map<std::string, automaton, std::less<>> patterns_;
};

}  // namespace troupe::schema
