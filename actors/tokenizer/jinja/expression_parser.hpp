// Parses what stands inside tags.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/tokenizer/jinja/lexer.hpp"
#include "troupe/actors/tokenizer/jinja/syntax.hpp"

namespace troupe::jinja {

/// Of expressions in each other, and of blocks.
inline constexpr std::int32_t max_syntax_depth = 128;
inline constexpr std::size_t max_names = 1000;

/// Recursive descent, with Jinja's precedence. Everything throws `fault`.
class expression_parser {
public:
  /// Adds to `names` those that it meets.
  expression_parser(token_stream& tokens, std::vector<std::string>& names)
      : tokens_(tokens), names_(names) {}

  expression parse_expression();
  /// Also `a, b`, a tuple without brackets.
  expression parse_bare_tuple();
  /// Leaves a following `if` alone.
  expression parse_disjunction();
  name_id parse_name();

  /// The first line on which each name is called as a macro.
  const std::map<name_id, std::int32_t>& macro_calls() const { return macro_calls_; }

  /// As in Jinja, a builtin that is lacking fails inside a condition only when a chat reaches it.
  /// `parse` reads what the condition governs.
  template <class Parse>
  void conditionally(Parse parse) {
    auto before = first_lack_;
    parse();
    first_lack_ = std::move(before);
  }
  /// The first builtin that is lacking outside all conditions.
  const std::optional<fault>& first_lack() const { return first_lack_; }

private:
  struct argument_list {
    std::vector<expression> positional;
    std::vector<std::pair<std::string, expression>> by_keyword;
  };

  expression parse_conjunction();
  expression parse_negation();
  expression parse_comparison();
  expression parse_arithmetic(std::size_t level);
  expression parse_unary();
  expression parse_primary();
  expression parse_named();
  expression parse_number();
  std::vector<expression> parse_items(std::string_view closer);
  expression parse_postfixes(expression owner);
  expression parse_subscript(expression owner);
  expression parse_filters_and_tests(expression subject);
  expression parse_test(expression subject);
  expression parse_call(const token& callee);
  /// After the opening bracket.
  argument_list parse_arguments();
  /// Reads a builtin's name and its arguments.
  expression parse_builtin(const builtin* (*find)(std::string_view), std::string_view noun,
                           expression subject);
  expression bind(const builtin& function, expression subject, argument_list arguments);
  void check_applied_name(const builtin& function, const argument_list& arguments);
  name_id intern(const std::string& name);

  expression make(expression::form type, std::vector<expression> operands, std::string text = {});

  token_stream& tokens_;
  std::vector<std::string>& names_;
  std::map<name_id, std::int32_t> macro_calls_;
  std::optional<fault> first_lack_;
  std::int32_t depth_ = 0;
};

}  // namespace troupe::jinja
