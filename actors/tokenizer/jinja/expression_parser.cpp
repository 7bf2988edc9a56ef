#include "troupe/actors/tokenizer/jinja/expression_parser.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include <fmt/core.h>

namespace troupe::jinja {
namespace {

using form = expression::form;

/// From the loosest to the tightest. An empty symbol matches nothing.
constexpr std::array<std::array<std::string_view, 4>, 3> arithmetic_levels{
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}}};

expression constant(value fixed) {
  return {.constant = std::move(fixed)};
}

/// An initializer list would copy whole trees.
template <class... Operands>
std::vector<expression> all_of(Operands... operands) {
  std::vector<expression> all;
  (all.push_back(std::move(operands)), ...);
  return all;
}

}  // namespace

expression expression_parser::make(form type, std::vector<expression> operands, std::string text) {
  expression made{.type = type, .text = std::move(text), .operands = std::move(operands)};
  for (const auto& operand : made.operands) {
    made.depth = std::max(made.depth, operand.depth + 1);
  }
  if (made.depth > max_syntax_depth) {
    tokens_.refuse(fmt::format("it is nested more than {} deep", max_syntax_depth));
  }
  return made;
}

name_id expression_parser::intern(const std::string& name) {
  const auto index = std::find(names_.begin(), names_.end(), name) - names_.begin();
  if (index == std::ssize(names_)) {
    if (names_.size() == max_names) {
      tokens_.refuse(fmt::format("there are more than {} names", max_names));
    }
    names_.push_back(name);
  }
  return static_cast<name_id>(index);
}

name_id expression_parser::parse_name() {
  return intern(tokens_.expect(token_type::name, "a name").text);
}

expression expression_parser::parse_bare_tuple() {
  auto items = all_of(parse_expression());
  if (!tokens_.is_at(",")) {
    return std::move(items.front());
  }
  while (tokens_.accept(",") && tokens_.peek().type != token_type::tag_end && !tokens_.is_at(")")) {
    items.push_back(parse_expression());
  }
  return make(form::tuple, std::move(items));
}

expression expression_parser::parse_expression() {
  const depth_guard level(depth_, max_syntax_depth, tokens_.peek().line);
  const auto lack_before = first_lack_;
  auto result = parse_disjunction();
  while (tokens_.accept("if")) {
    auto condition = parse_disjunction();
    auto otherwise = tokens_.accept("else") ? parse_expression() : expression();
    result = make(form::conditional,
                  all_of(std::move(condition), std::move(result), std::move(otherwise)));
    first_lack_ = lack_before;
  }
  return result;
}

expression expression_parser::parse_disjunction() {
  auto result = parse_conjunction();
  while (tokens_.accept("or")) {
    result = make(form::disjunction, all_of(std::move(result), parse_conjunction()));
  }
  return result;
}

expression expression_parser::parse_conjunction() {
  auto result = parse_negation();
  while (tokens_.accept("and")) {
    result = make(form::conjunction, all_of(std::move(result), parse_negation()));
  }
  return result;
}

expression expression_parser::parse_negation() {
  if (!tokens_.accept("not")) {
    return parse_comparison();
  }
  const depth_guard level(depth_, max_syntax_depth, tokens_.peek().line);
  return make(form::negation, all_of(parse_negation()));
}

expression expression_parser::parse_comparison() {
  const auto accept_symbol = [this]() -> std::string {
    for (const auto* symbol : {"==", "!=", "<", "<=", ">", ">=", "in"}) {
      if (tokens_.accept(symbol)) {
        return symbol;
      }
    }
    return tokens_.is_at("in", 1) && tokens_.accept("not") && tokens_.accept("in") ? "not in" : "";
  };
  auto left = parse_arithmetic(0);
  auto symbol = accept_symbol();
  if (symbol.empty()) {
    return left;
  }
  auto result =
      make(form::comparison, all_of(std::move(left), parse_arithmetic(0)), std::move(symbol));
  if (!accept_symbol().empty()) {
    tokens_.refuse("a chain of comparisons is not supported");
  }
  return result;
}

expression expression_parser::parse_arithmetic(std::size_t level) {
  if (level == arithmetic_levels.size()) {
    auto operand = parse_filters_and_tests(parse_unary());
    if (tokens_.is_at("**")) {
      tokens_.refuse("the operator ** is not supported");
    }
    return operand;
  }
  const auto& symbols = arithmetic_levels[level];
  auto result = parse_arithmetic(level + 1);
  while (
      std::any_of(symbols.begin(), symbols.end(), [&](auto each) { return tokens_.is_at(each); })) {
    if (tokens_.is_at("%") && result.constant.is(kind::text)) {
      tokens_.refuse("formatting a string with % is not supported");
    }
    const auto& symbol = tokens_.take().text;
    result = make(form::arithmetic, all_of(std::move(result), parse_arithmetic(level + 1)), symbol);
  }
  return result;
}

expression expression_parser::parse_unary() {
  if (!tokens_.is_at("-") && !tokens_.is_at("+")) {
    return parse_postfixes(parse_primary());
  }
  const depth_guard level(depth_, max_syntax_depth, tokens_.peek().line);
  const auto& sign = tokens_.take().text;
  return make(form::arithmetic, all_of(constant(value::integer(0)), parse_unary()), sign);
}

expression expression_parser::parse_primary() {
  if (tokens_.peek().type == token_type::name) {
    return parse_named();
  }
  if (tokens_.peek().type == token_type::number) {
    return parse_number();
  }
  if (tokens_.peek().type == token_type::string) {
    std::string text;
    while (tokens_.peek().type == token_type::string) {
      text += tokens_.take().text;
    }
    return constant(value::text(text));
  }
  if (tokens_.accept("[")) {
    return make(form::list, parse_items("]"));
  }
  if (tokens_.accept("{")) {
    return make(form::dict, parse_items("}"));
  }
  if (!tokens_.accept("(")) {
    tokens_.refuse_next("a value");
  }
  auto inner = tokens_.is_at(")") ? make(form::tuple, {}) : parse_bare_tuple();
  tokens_.expect(")");
  return inner;
}

expression expression_parser::parse_named() {
  const auto& word = tokens_.take();
  if (word.text == "true" || word.text == "True" || word.text == "false" || word.text == "False") {
    return constant(value::boolean(word.text.ends_with("rue")));
  }
  if (word.text == "none" || word.text == "None") {
    return constant(value::none());
  }
  if (word.text == "varargs" || word.text == "kwargs" || word.text == "caller") {
    throw fault(fmt::format("a macro's {} is not supported", word.text), word.line);
  }
  return tokens_.accept("(") ? parse_call(word)
                             : expression{.type = form::variable, .name = intern(word.text)};
}

expression expression_parser::parse_number() {
  const auto& digits = tokens_.peek().text;
  const auto* last = digits.data() + digits.size();
  const auto read = [&](auto number) {
    const auto [end, failed] = std::from_chars(digits.data(), last, number);
    if (failed != std::errc() || end != last) {
      tokens_.refuse(fmt::format("the number {:.40} is out of range", digits));
    }
    tokens_.take();
    return number;
  };
  return constant(digits.find_first_of(".eE") == std::string::npos
                      ? value::integer(read(std::int64_t{}))
                      : value::real(read(double{})));
}

std::vector<expression> expression_parser::parse_items(std::string_view closer) {
  std::vector<expression> items;
  while (!tokens_.accept(closer)) {
    items.push_back(parse_expression());
    if (closer == "}") {
      tokens_.expect(":");
      items.push_back(parse_expression());
    }
    if (!tokens_.is_at(closer)) {
      tokens_.expect(",");
    }
  }
  return items;
}

expression expression_parser::parse_postfixes(expression owner) {
  while (true) {
    if (tokens_.accept("[")) {
      owner = parse_subscript(std::move(owner));
    } else if (!tokens_.accept(".")) {
      return owner;
    } else if (tokens_.peek().type == token_type::number) {
      owner = make(form::item, all_of(std::move(owner), parse_number()));
    } else if (tokens_.is_at("(", 1)) {
      owner = parse_builtin(find_method, "method", std::move(owner));
    } else {
      const auto& name = tokens_.expect(token_type::name, "an attribute").text;
      if (owner.type == form::variable && owner.name == syntax_tree::loop_name &&
          name.starts_with("depth")) {
        tokens_.refuse(fmt::format("loop.{} is not supported", name));
      }
      owner = make(form::attribute, all_of(std::move(owner)), name);
    }
  }
}

expression expression_parser::parse_subscript(expression owner) {
  const auto parse_bound = [this] {
    return tokens_.is_at(":") || tokens_.is_at("]") ? constant(value::none()) : parse_expression();
  };
  auto operands = all_of(std::move(owner), tokens_.is_at("]") ? parse_expression() : parse_bound());
  const bool is_slice = tokens_.is_at(":");
  while (is_slice && operands.size() < 4) {
    operands.push_back(tokens_.accept(":") ? parse_bound() : constant(value::none()));
  }
  tokens_.expect("]");
  return make(is_slice ? form::slice : form::item, std::move(operands));
}

expression expression_parser::parse_filters_and_tests(expression subject) {
  while (true) {
    if (tokens_.accept("|")) {
      subject = parse_builtin(find_filter, "filter", std::move(subject));
    } else if (tokens_.accept("is")) {
      subject = parse_test(std::move(subject));
    } else {
      return subject;
    }
  }
}

expression expression_parser::parse_test(expression subject) {
  const bool negated = tokens_.accept("not");
  auto result = parse_builtin(find_test, "test", std::move(subject));
  return negated ? make(form::negation, all_of(std::move(result))) : std::move(result);
}

expression expression_parser::parse_call(const token& callee) {
  auto arguments = parse_arguments();
  if (const auto* function = find_function(callee.text)) {
    return bind(*function, {}, std::move(arguments));
  }
  auto operands = std::move(arguments.positional);
  if (callee.text == "dict" || callee.text == "namespace") {
    if (!operands.empty()) {
      throw fault(fmt::format("{}() is supported with keywords only", callee.text), callee.line);
    }
    for (auto& [keyword, argument] : arguments.by_keyword) {
      operands.push_back(constant(value::text(keyword)));
      operands.push_back(std::move(argument));
    }
    auto members = make(form::dict, std::move(operands));
    return callee.text == "dict" ? std::move(members)
                                 : make(form::name_space, all_of(std::move(members)));
  }
  std::vector<name_id> keywords;
  for (auto& [keyword, argument] : arguments.by_keyword) {
    keywords.push_back(intern(keyword));
    operands.push_back(std::move(argument));
  }
  auto call = make(form::macro, std::move(operands));
  call.name = intern(callee.text);
  call.keywords = std::move(keywords);
  macro_calls_.try_emplace(call.name, callee.line);
  return call;
}

expression_parser::argument_list expression_parser::parse_arguments() {
  argument_list arguments;
  while (!tokens_.accept(")")) {
    if (tokens_.is_at("=", 1) || !arguments.by_keyword.empty()) {
      const auto& keyword = tokens_.expect(token_type::name, "a keyword").text;
      tokens_.expect("=");
      arguments.by_keyword.emplace_back(keyword, parse_expression());
    } else {
      arguments.positional.push_back(parse_expression());
    }
    if (!tokens_.is_at(")")) {
      tokens_.expect(",");
    }
  }
  return arguments;
}

expression expression_parser::parse_builtin(const builtin* (*find)(std::string_view),
                                            std::string_view noun, expression subject) {
  const auto& name = tokens_.expect(token_type::name, "a name");
  const auto* found = find(name.text);
  argument_list arguments;
  if (tokens_.accept("(")) {
    arguments = parse_arguments();
  } else if (find == find_test && found != nullptr && !found->parameters.empty()) {
    arguments.positional.push_back(parse_postfixes(parse_primary()));
  }
  if (found != nullptr) {
    return bind(*found, std::move(subject), std::move(arguments));
  }
  const fault lack(fmt::format("the {} {} is not supported", noun, name.text), name.line);
  first_lack_ = first_lack_.value_or(lack);
  return bind(*find_function("raise_exception"), {}, {all_of(constant(value::text(lack.what())))});
}

/// `map`, `select` and their kin take the name of another builtin as a string.
void expression_parser::check_applied_name(const builtin& function,
                                           const argument_list& arguments) {
  const std::size_t index = function.name.ends_with("attr") ? 1 : 0;
  if (index >= arguments.positional.size() ||
      !arguments.positional[index].constant.is(kind::text)) {
    return;
  }
  const auto name = arguments.positional[index].constant.as_bytes();
  const bool is_map = function.name == "map";
  if ((is_map ? find_filter(name) : find_test(name)) == nullptr) {
    const auto lack = fmt::format("the {} {} is not supported", is_map ? "filter" : "test", name);
    first_lack_ = first_lack_.value_or(fault(lack, tokens_.peek().line));
  }
}

expression expression_parser::bind(const builtin& function, expression subject,
                                   argument_list arguments) {
  const auto& parameters = function.parameters;
  auto operands = all_of(std::move(subject));
  if (!parameters.empty() && parameters.back() == "*") {
    check_applied_name(function, arguments);
    operands.resize(parameters.size());
  } else if (arguments.positional.size() > parameters.size()) {
    tokens_.refuse(
        fmt::format("{} is supported with at most {} arguments", function.name, parameters.size()));
  }
  std::move(arguments.positional.begin(), arguments.positional.end(), std::back_inserter(operands));
  for (auto& [keyword, argument] : arguments.by_keyword) {
    const std::size_t index =
        std::find(parameters.begin(), parameters.end(), keyword) - parameters.begin();
    if (index == parameters.size()) {
      tokens_.refuse(fmt::format("the argument {} of {} is not supported", keyword, function.name));
    }
    operands.resize(std::max(operands.size(), index + 2));
    operands[index + 1] = std::move(argument);
  }
  auto call = make(form::builtin, std::move(operands));
  call.function = &function;
  return call;
}

}  // namespace troupe::jinja
