#include "troupe/actors/tokenizer/schema/rule_set.hpp"

#include <set>
#include <utility>

#include <fmt/format.h>

#include "troupe/protocol/error.hpp"

namespace troupe::schema {

phrase::phrase(rule named) : ebnf(fmt::format("r{}", named.value())), needs{named} {}

phrase operator+(phrase left, const phrase& right) {
  left.ebnf.append(left.ebnf.empty() ? "" : " ").append(right.ebnf);
  left.needs.insert(left.needs.end(), right.needs.begin(), right.needs.end());
  return left;
}

phrase literal(std::string_view text) {
  std::string quoted = "\"";
  for (const char byte : text) {
    if (byte == '\0') {  // It would end xgrammar's string.
      throw failure(errc::invalid_request, "a grammar cannot spell the character U+0000");
    }
    if (static_cast<unsigned char>(byte) < ' ' || byte == '"' || byte == '\\') {
      quoted += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      quoted += byte;
    }
  }
  return phrase(quoted + '"');
}

phrase token(token_id id) {
  return phrase(fmt::format("Token({})", id));
}

phrase tokens_but(const std::vector<token_id>& excluded) {
  return phrase(fmt::format("ExcludeToken({})*", fmt::join(excluded, ", ")));
}

phrase text_without(std::string_view excluded) {
  return phrase(fmt::format("TagDispatch(excludes=({},))", literal(excluded).ebnf));
}

phrase text_with(std::string_view trigger, rule sequel, bool repeats) {
  return phrase(fmt::format("TagDispatch(({}, {}), loop_after_dispatch={})", literal(trigger).ebnf,
                            phrase(sequel).ebnf, repeats),
                {sequel});
}

rule rule_set::add(std::initializer_list<phrase> alternatives) {
  const rule added(static_cast<std::int32_t>(rules_.size()));
  rules_.emplace_back();
  for (const auto& alternative : alternatives) {
    allow(added, alternative);
  }
  return added;
}

void rule_set::allow(rule owner, phrase alternative) {
  std::size_t unmet_needs = 0;
  for (const rule needed : alternative.needs) {
    if (!is_productive(needed)) {
      rules_[needed.value()].waiting.push_back(productions_.size());
      ++unmet_needs;
    }
  }
  rules_.at(owner.value()).productions.push_back(productions_.size());
  productions_.push_back({owner, std::move(alternative), unmet_needs});
  if (unmet_needs == 0) {
    mark_productive(owner);
  }
}

void rule_set::set_option(rule owner, std::string option) {
  rules_.at(owner.value()).option = std::move(option);
}

void rule_set::set_lookahead(rule owner, std::string ebnf) {
  rules_.at(owner.value()).lookahead = std::move(ebnf);
}

void rule_set::mark_productive(rule first) {
  for (std::vector found{first}; !found.empty();) {
    definition& productive = rules_[found.back().value()];
    found.pop_back();
    productive.is_productive = true;
    for (const auto index : std::exchange(productive.waiting, {})) {
      if (--productions_[index].unmet_needs == 0) {
        found.push_back(productions_[index].owner);
      }
    }
  }
}

std::string rule_set::to_ebnf(rule root) const {
  TROUPE_ENSURE(is_productive(root));
  auto text = fmt::format("root ::= {}\n", phrase(root).ebnf);
  std::set reached{root};
  for (std::vector unwritten{root}; !unwritten.empty();) {
    const rule next = unwritten.back();
    unwritten.pop_back();
    const definition& defined = rules_[next.value()];
    std::vector<std::string_view> alternatives;
    for (const auto index : defined.productions) {
      const auto& [owner, body, unmet_needs] = productions_[index];
      if (unmet_needs > 0) {
        continue;
      }
      alternatives.push_back(body.ebnf.empty() ? std::string_view("\"\"") : body.ebnf);
      for (const rule needed : body.needs) {
        if (reached.insert(needed).second) {
          unwritten.push_back(needed);
        }
      }
    }
    text += fmt::format("{}{} ::= {}{}\n", phrase(next).ebnf,
                        defined.option.empty() ? "" : fmt::format("[{}]", defined.option),
                        fmt::join(alternatives, " | "),
                        defined.lookahead.empty() ? "" : fmt::format(" (={})", defined.lookahead));
  }
  return text;
}

}  // namespace troupe::schema
