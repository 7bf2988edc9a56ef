// Parses a template's tags and blocks.
#include <algorithm>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/jinja/expression_parser.hpp"

namespace troupe::jinja {
namespace {

using form = statement::form;
using block = std::vector<statement>;

class statement_parser {
public:
  explicit statement_parser(std::string_view source) : tokens_(source) {}

  syntax_tree run() && {
    tree_.body = parse_block({});
    if (const auto& lack = expressions_.first_lack()) {
      throw fault(*lack);
    }
    for (const auto& [name, line] : expressions_.macro_calls()) {
      if (!macros_.contains(name)) {
        throw fault(fmt::format("the function {} is not supported", tree_.names[name]), line);
      }
    }
    return std::move(tree_);
  }

private:
  /// Stops inside the first tag that starts with one of `closers`, or without any at the end.
  block parse_block(std::initializer_list<std::string_view> closers) {
    const depth_guard level(depth_, max_syntax_depth, tokens_.peek().line);
    block body;
    while (tokens_.peek().type != token_type::end) {
      const auto& next = tokens_.take();
      if (next.type != token_type::block_begin) {
        body.push_back(parse_output(next));
      } else if (std::any_of(closers.begin(), closers.end(),
                             [&](auto closer) { return tokens_.is_at(closer); })) {
        return body;
      } else {
        body.push_back(parse_tag());
        end_tag();
      }
    }
    if (closers.size() > 0) {
      tokens_.refuse_next(*closers.begin());
    }
    return body;
  }

  void end_tag() { tokens_.expect(token_type::tag_end, "the end of the tag"); }

  /// From the end of an opening tag to the name in its closing one.
  block parse_until(std::string_view closer) {
    end_tag();
    auto body = parse_block({closer});
    tokens_.expect(closer);
    return body;
  }

  /// The same, for a block that `break` cannot leave.
  block parse_closed(std::string_view closer) {
    const bool in_loop = std::exchange(in_loop_, false);
    auto body = parse_until(closer);
    in_loop_ = in_loop;
    return body;
  }

  statement parse_output(const token& first) {
    statement output{.line = first.line};
    if (first.type == token_type::data) {
      output.expressions.push_back({.constant = value::text(first.text)});
    } else {
      output.expressions.push_back(expressions_.parse_bare_tuple());
      end_tag();
    }
    return output;
  }

  /// Stops before the end of the statement's last tag.
  statement parse_tag() {
    const auto& tag = tokens_.expect(token_type::name, "a tag");
    statement made{.line = tag.line};
    if (tag.text == "if") {
      expressions_.conditionally([&] { parse_branch(made); });
    } else if (tag.text == "for") {
      parse_loop(made);
    } else if (tag.text == "set") {
      parse_assignment(made);
    } else if (tag.text == "macro") {
      parse_macro(made);
    } else if (tag.text == "generation") {  // It marks an answer for training.
      made.type = form::branch;
      made.blocks.push_back(parse_closed("endgeneration"));
    } else if (in_loop_ && (tag.text == "break" || tag.text == "continue")) {
      made.type = tag.text == "break" ? form::break_loop : form::continue_loop;
    } else {
      throw fault(fmt::format("the tag {} is out of place or not supported", tag.text), tag.line);
    }
    return made;
  }

  void parse_branch(statement& branch) {
    branch.type = form::branch;
    do {
      branch.expressions.push_back(expressions_.parse_expression());
      end_tag();
      branch.blocks.push_back(parse_block({"endif", "elif", "else"}));
    } while (tokens_.accept("elif"));
    if (tokens_.accept("else")) {
      branch.blocks.push_back(parse_until("endif"));
    } else {
      tokens_.expect("endif");
    }
  }

  std::vector<name_id> parse_targets() {
    const bool in_brackets = tokens_.accept("(");
    std::vector names{expressions_.parse_name()};
    while (tokens_.accept(",")) {
      names.push_back(expressions_.parse_name());
    }
    if (in_brackets) {
      tokens_.expect(")");
    }
    return names;
  }

  void parse_loop(statement& loop) {
    loop.type = form::loop;
    loop.names = parse_targets();
    tokens_.expect("in");
    loop.expressions.push_back(expressions_.parse_disjunction());
    if (tokens_.accept("if")) {
      loop.expressions.push_back(expressions_.parse_expression());
    }
    if (tokens_.is_at("recursive")) {
      tokens_.refuse("a recursive loop is not supported");
    }
    end_tag();
    const bool in_loop = std::exchange(in_loop_, true);
    loop.blocks.push_back(parse_block({"endfor", "else"}));
    in_loop_ = in_loop;
    if (tokens_.accept("else")) {
      loop.blocks.push_back(parse_until("endfor"));
    } else {
      tokens_.expect("endfor");
    }
  }

  void parse_assignment(statement& assignment) {
    assignment.names = parse_targets();
    if (assignment.names.size() == 1 && tokens_.accept(".")) {
      assignment.member = tokens_.expect(token_type::name, "an attribute").text;
    }
    if (tokens_.accept("=")) {
      assignment.type = form::assign;
      assignment.expressions.push_back(expressions_.parse_bare_tuple());
    } else {
      assignment.type = form::capture;
      assignment.blocks.push_back(parse_closed("endset"));
    }
  }

  void parse_macro(statement& macro) {
    macro.type = form::macro;
    if (const auto& name = tokens_.peek().text; find_function(name) != nullptr) {
      tokens_.refuse(fmt::format("a macro that hides the function {} is not supported", name));
    }
    macro.names.push_back(expressions_.parse_name());
    macros_.insert(macro.names.front());
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      macro.names.push_back(expressions_.parse_name());
      macro.expressions.push_back(tokens_.accept("=") ? expressions_.parse_expression()
                                                      : expression());
      if (!tokens_.is_at(")")) {
        tokens_.expect(",");
      }
    }
    macro.blocks.push_back(parse_closed("endmacro"));
  }

  token_stream tokens_;
  syntax_tree tree_;
  expression_parser expressions_{tokens_, tree_.names};
  std::set<name_id> macros_;
  std::int32_t depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

syntax_tree parse(std::string_view source) {
  return statement_parser(source).run();
}

}  // namespace troupe::jinja
