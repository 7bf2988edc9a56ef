// The part of `schema_rules` that writes objects.
#include <set>

#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/actors/tokenizer/schema/schema_rules.hpp"

namespace troupe::schema {
namespace {

using jinja::kind;

/// The most rules that may be spent on letting an object's optional members come in any order.
constexpr std::size_t max_order_states = 64;

struct listed_member {
  phrase written;
  bool is_required = false;
};

/// A model that passes over an optional member in a fixed order cannot return to it. So optional
/// members come anywhere, if that can be afforded, and only the others keep their order.
class member_order {
public:
  member_order(rule_set& rules, const object_syntax& syntax, std::vector<listed_member> listed,
               std::optional<phrase> unlisted, bool may_repeat)
      : rules_(rules), syntax_(syntax), unlisted_(std::move(unlisted)) {
    const std::size_t required = std::ranges::count(listed, true, &listed_member::is_required);
    const std::size_t optional = listed.size() - required;
    // Telling which have been written takes a state for each subset of them.
    const bool is_affordable = optional < 16 && (required + 1) << optional <= max_order_states;
    subsets_ = is_affordable ? std::size_t{1} << optional : 1;
    for (auto& member : listed) {
      if (!member.is_required && (is_affordable || may_repeat)) {
        loose_.push_back(std::move(member.written));
      } else {
        ordered_.push_back(std::move(member));
        must_reach_ = ordered_.back().is_required ? ordered_.size() : must_reach_;
      }
    }
  }

  /// One member or more, and the closing.
  rule write() {
    const auto states = (ordered_.size() + 1) * subsets_;
    for (std::size_t state = 0; state < states; ++state) {
      before_.push_back(rules_.add());
      after_.push_back(rules_.add({syntax_.separator + before_.back()}));
      if (state / subsets_ >= must_reach_) {
        rules_.allow(after_.back(), syntax_.closing);
      }
    }
    const rule any_loose = rules_.add();
    for (const auto& member : loose_) {
      rules_.allow(any_loose, member);
    }
    for (std::size_t state = 0; state < states; ++state) {
      allow_ordered(state);
      if (subsets_ == 1) {
        rules_.allow(before_[state], any_loose + after_[state]);
      }
      for (std::size_t index = 0, bit = 1; bit < subsets_; ++index, bit *= 2) {
        if ((state & bit) == 0) {
          rules_.allow(before_[state], loose_[index] + after_[state + bit]);
        }
      }
    }
    return before_.front();
  }

private:
  void allow_ordered(std::size_t state) {
    if (const auto position = state / subsets_; position < ordered_.size()) {
      rules_.allow(before_[state], ordered_[position].written + after_[state + subsets_]);
      if (!ordered_[position].is_required) {
        rules_.allow(before_[state], before_[state + subsets_]);
      }
    } else if (unlisted_) {
      rules_.allow(before_[state], *unlisted_ + after_[state]);
    }
  }

  rule_set& rules_;
  const object_syntax& syntax_;
  std::vector<listed_member> ordered_;
  std::vector<phrase> loose_;
  std::optional<phrase> unlisted_;
  std::size_t must_reach_ = 0;  ///< The position after the last required member.
  std::size_t subsets_ = 1;
  // By state: a position in `ordered_` times `subsets_`, plus a bit for each loose member so far.
  std::vector<rule> before_;  ///< Where a member must come.
  std::vector<rule> after_;   ///< Where one has just ended.
};

}  // namespace

object_syntax schema_rules::json_object_syntax() {
  return {.opening = json_.opening("{"),
          .separator = json_.comma(),
          .closing = json_.closing("}"),
          .empty = json_.opening("{") + literal("}"),
          .member = [this](std::string_view name, const conjunction& wanted) {
            return literal(jinja::to_json(value::text(name)).bytes()) + json_syntax_rules::colon() +
                   value_rule(wanted);
          }};
}

rule schema_rules::members(const conjunction& plain, const object_syntax& syntax) {
  const auto required_names = plain.required_names();
  const std::set required(required_names.begin(), required_names.end());
  std::vector<listed_member> listed;
  for (const auto name : plain.property_names()) {
    listed.push_back(
        {syntax.member(name, document_.property(plain, name)), required.contains(name)});
  }
  auto unlisted = unlisted_member(plain, syntax);

  const auto count = plain.counts("minProperties", "maxProperties");
  if (count.least > std::max<std::int64_t>(std::ssize(required), 1)) {
    document_.cannot_enforce("minProperties", "is supported up to 1, or to the required members");
  }
  if (count.most < (unlisted ? unbounded : std::ssize(listed))) {
    document_.cannot_enforce("maxProperties", "is supported only if it allows every member");
  }
  member_order order(rules_, syntax, std::move(listed), std::move(unlisted),
                     !document_.is_strict());
  const rule whole = rules_.add({syntax.opening + order.write()});
  if (required.empty() && count.least == 0) {
    rules_.allow(whole, syntax.empty);
  }
  return whole;
}

/// Beside `properties` there is none, unless the schema asks for it: nobody who lists members wants
/// a model to make up others.
std::optional<phrase> schema_rules::unlisted_member(const conjunction& plain,
                                                    const object_syntax& syntax) {
  const auto names = plain.property_names();
  conjunction keys{plain.all("propertyNames")};
  conjunction values;
  std::vector<value::member> patterns;
  for (const auto& schema : plain.schemas) {
    if (const auto given = schema.find("patternProperties");
        given.is(kind::dict) && given.is_true()) {
      patterns.insert(patterns.end(), given.as_dict().begin(), given.as_dict().end());
      values.schemas.push_back(given.as_dict().front().second);
    } else if (const auto other = schema.find("additionalProperties"); other.is_defined()) {
      values.schemas.push_back(other);
    }
  }
  const bool is_closed = values.schemas.empty() && !plain.all("properties").empty();
  if (is_closed || std::ranges::any_of(values.schemas, is_false)) {
    return std::nullopt;
  }
  const bool limits_keys = !patterns.empty() || !keys.schemas.empty();
  if (syntax.unlisted_member) {
    return names.empty() && !limits_keys ? std::optional(syntax.unlisted_member(values))
                                         : std::nullopt;
  }
  const auto tail = [&] { return json_syntax_rules::colon() + value_rule(values); };
  if (!limits_keys) {
    return json_.string_other_than(names) + tail();
  }
  if (patterns.size() > 1) {
    document_.cannot_enforce("patternProperties", "is supported with one pattern");
    return json_.string_other_than(names) + json_syntax_rules::colon() + json_.any_value();
  }
  std::vector<value::member> key_schema{{value::text("type"), value::text("string")}};
  if (!patterns.empty()) {
    document_.pattern(patterns.front().first, "patternProperties");
    key_schema.emplace_back(value::text("pattern"), patterns.front().first);
  }
  keys.schemas.push_back(made_up_.emplace_back(value::dict(std::move(key_schema))));
  // A listed name must not come again with a value that fits only the unlisted ones.
  const auto is_key = [&](std::string_view name) { return admits(keys, value::text(name)); };
  return std::ranges::any_of(names, is_key) ? std::nullopt
                                            : std::optional(value_rule(keys) + tail());
}

}  // namespace troupe::schema
