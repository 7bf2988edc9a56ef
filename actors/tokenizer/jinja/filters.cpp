// Jinja's filters, with transformers' `tojson`.
#include <algorithm>
#include <charconv>
#include <cmath>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/jinja/builtins.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/actors/tokenizer/jinja/strings.hpp"

namespace troupe::jinja {
namespace {

using reads = builtin::reads;

bool is_given(const value& argument) {
  return argument.is_defined() && !argument.is(kind::none);
}

/// Calls a string's method on the subject as text.
value as_method(std::string_view name, const invocation& call) {
  return find_method(name)->run({to_text(call.subject), call.arguments, call.work});
}

/// A width in spaces, or the string itself.
traced_text indentation(const value& given, budget& work) {
  return (given.is(kind::text) ? given : calculate("*", value::text(" "), given, work)).as_text();
}

/// Follows a path such as `function.name`. Without one it returns the item.
value follow(value item, const value& path, budget& work) {
  if (!path.is(kind::text)) {
    return is_given(path) ? item_of(item, path, work) : item;
  }
  for (const auto& name : split(path.as_text(), ".")) {
    item = item_of(item, name, work);
  }
  return item;
}

value sort_key(const value& item, const value& case_sensitive, budget& work) {
  return item.is(kind::text) && !case_sensitive.is_true()
             ? work.paid(value(change_case(item.as_text(), letter_case::lower)))
             : item;
}

value sorted(const invocation& call, const value& items, const value& reverse,
             const value& case_sensitive, const value& path) {
  std::vector<value::member> by_key;
  for (const auto& item : items.as_list()) {
    by_key.emplace_back(sort_key(follow(item, path, call.work), case_sensitive, call.work), item);
  }
  std::stable_sort(by_key.begin(), by_key.end(), [&](const auto& left, const auto& right) {
    return compare(reverse.is_true() ? ">" : "<", left.first, right.first, call.work);
  });
  value::list result;
  for (const auto& each : by_key) {
    result.push_back(each.second);
  }
  return value(std::move(result));
}

value items(const invocation& call) {
  return call.subject.is_defined() ? find_method("items")->run(call) : value(value::list());
}

value dictsort(const invocation& call) {
  const bool by_value = call[1].is_defined() && call[1].as_bytes() == "value";
  return sorted(call, find_method("items")->run(call), call[2], call[0],
                value::integer(by_value ? 1 : 0));
}

value sort(const invocation& call) {
  return sorted(call, items_of(call.subject, call.work), call[0], call[1], call[2]);
}

value unique(const invocation& call) {
  const auto all = items_of(call.subject, call.work);
  value::list keys;
  value::list kept;
  for (const auto& item : all.as_list()) {
    auto key = sort_key(follow(item, call[1], call.work), call[0], call.work);
    if (std::none_of(keys.begin(), keys.end(),
                     [&](const value& seen) { return compare("==", seen, key, call.work); })) {
      keys.push_back(std::move(key));
      kept.push_back(item);
    }
  }
  return value(std::move(kept));
}

value reverse(const invocation& call) {
  const auto subject =
      call.subject.is(kind::text) ? call.subject : items_of(call.subject, call.work);
  return slice_of(subject, value::none(), value::none(), value::integer(-1), call.work);
}

value length(const invocation& call) {
  if (call.subject.is(kind::text)) {
    call.work.spend(call.subject.shallow_cost());
    return value::integer(count_characters(call.subject.as_bytes()));
  }
  return value::integer(call.subject.is(kind::dict)
                            ? std::ssize(call.subject.as_dict())
                            : std::ssize(items_of(call.subject, call.work).as_list()));
}

template <int Index>
value item_at(const invocation& call) {
  return item_of(items_of(call.subject, call.work), value::integer(Index), call.work);
}

value with_default(const invocation& call) {
  if (call[1].is_true() ? call.subject.is_true() : call.subject.is_defined()) {
    return call.subject;
  }
  return call.arguments.empty() ? value::text("") : call[0];
}

value join(const invocation& call) {
  const auto all = items_of(call.subject, call.work);
  const auto separator = to_text(call[0]);
  traced_text text;
  for (const auto& item : all.as_list()) {
    if (&item != all.as_list().data()) {
      text.append(separator.as_text());
    }
    write_text(follow(item, call[1], call.work), text);
  }
  return value(std::move(text));
}

const builtin& require(const builtin* found, std::string_view what, const value& name) {
  if (found == nullptr) {
    throw fault(fmt::format("the {} {:.100} is not supported", what, name.as_bytes()));
  }
  return *found;
}

/// `map(attribute=PATH, default=VALUE)`, or `map(FILTER, ARGUMENT...)`, whose arguments come third.
value map(const invocation& call) {
  value::list mapped;
  const auto all = items_of(call.subject.is_true() ? call.subject : value(), call.work);
  for (const auto& item : all.as_list()) {
    if (call.arguments.size() > 2) {
      const auto& filter = require(find_filter(call[2].as_bytes()), "filter", call[2]);
      if (filter.name == "map") {
        throw fault("map cannot apply itself");
      }
      mapped.push_back(filter({item, call.arguments.subspan(3), call.work}));
    } else {
      auto found = follow(item, call[0], call.work);
      mapped.push_back(found.is_defined() || !is_given(call[1]) ? found : call[1]);
    }
  }
  return value(std::move(mapped));
}

/// `select` and `reject`, and with a path as the first argument `selectattr` and `rejectattr`.
template <bool Keeps, bool ByPath>
value choose(const invocation& call) {
  constexpr std::size_t test_at = ByPath ? 1 : 0;
  const auto& name = call[test_at];
  const auto* test =
      name.is_defined() ? &require(find_test(name.as_bytes()), "test", name) : nullptr;
  const auto all = items_of(call.subject.is_true() ? call.subject : value(), call.work);
  value::list chosen;
  for (const auto& item : all.as_list()) {
    auto verdict = ByPath ? follow(item, call[0], call.work) : item;
    if (test != nullptr) {
      verdict = (*test)({verdict, call.arguments.subspan(test_at + 1), call.work});
    }
    if (verdict.is_true() == Keeps) {
      chosen.push_back(item);
    }
  }
  return value(std::move(chosen));
}

value tojson(const invocation& call) {
  json_style style{
      .ensure_ascii = call[0].is_true(), .sort_keys = call[3].is_true(), .work = &call.work};
  if (is_given(call[1])) {
    style.indent = indentation(call[1], call.work);
    style.item_separator = traced_text(",");
  }
  if (is_given(call[2])) {
    style.item_separator = item_of(call[2], value::integer(0), call.work).as_text();
    style.key_separator = item_of(call[2], value::integer(1), call.work).as_text();
  }
  return value(to_json(call.subject, style));
}

value indent(const invocation& call) {
  const auto margin = indentation(call[0].is_defined() ? call[0] : value::integer(4), call.work);
  const auto lines = split(call.subject.as_text(), "\n");
  call.work.spend(std::ssize(lines));
  traced_text text;
  for (const auto& line : lines) {
    const bool is_first = &line == lines.data();
    text.append(is_first ? "" : "\n");
    if (is_first ? call[1].is_true() : line.is_true() || call[2].is_true()) {
      text.append(margin);
    }
    text.append(line.as_text());
  }
  return value(std::move(text));
}

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  text = strip(text);
  text.remove_prefix(text.starts_with('+') ? 1 : 0);
  Number number{};
  const auto [end, failed] = std::from_chars(text.data(), text.data() + text.size(), number);
  return failed == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                   : std::nullopt;
}

std::optional<double> real_of(const value& given) {
  if (given.is(kind::text)) {
    return parse_number<double>(given.as_bytes());
  }
  return given.is_number() || !given.is_defined() ? std::optional(given.as_real()) : std::nullopt;
}

value to_float(const invocation& call) {
  const auto number = real_of(call.subject);
  return number || !call[0].is_defined() ? value::real(number.value_or(0)) : call[0];
}

value to_int(const invocation& call) {
  const auto& given = call.subject;
  if (given.is_integer()) {
    return value::integer(given.number());
  }
  if (const auto exact =
          given.is(kind::text) ? parse_number<std::int64_t>(given.as_bytes()) : std::nullopt) {
    return value::integer(*exact);
  }
  const auto number = real_of(given);
  if (!number || std::isnan(*number)) {
    return call[0].is_defined() ? call[0] : value::integer(0);
  }
  if (std::abs(*number) >= 0x1p63) {
    throw fault("an integer has more than 64 bits");
  }
  return value::integer(static_cast<std::int64_t>(*number));
}

value absolute(const invocation& call) {
  const auto sign = value::integer(call.subject.as_real() < 0 ? -1 : 1);
  return calculate("*", call.subject, sign, call.work);
}

value replace_as_text(const invocation& call) {
  const auto most = is_given(call[2]) ? call[2].as_integer() : -1;
  return value(replace(to_text(call.subject).as_text(), to_text(call[0]).as_bytes(),
                       to_text(call[1]).as_text(), most));
}

value stringify(const invocation& call) {
  return to_text(call.subject);
}

value listify(const invocation& call) {
  return value(items_of(call.subject, call.work).as_list());
}

}  // namespace

const builtin* find_filter(std::string_view name) {
  static const std::vector<builtin> filters{
      {"abs", {}, reads::little, absolute},
      {"capitalize",
       {},
       reads::everything,
       [](const invocation& call) { return as_method("capitalize", call); }},
      {"count", {}, reads::little, length},
      {"d", {"default_value", "boolean"}, reads::little, with_default},
      {"default", {"default_value", "boolean"}, reads::little, with_default},
      {"dictsort", {"case_sensitive", "by", "reverse"}, reads::surface, dictsort},
      {"first", {}, reads::little, item_at<0>},
      {"float", {"default"}, reads::surface, to_float},
      {"indent", {"width", "first", "blank"}, reads::surface, indent},
      {"int", {"default"}, reads::surface, to_int},
      {"items", {}, reads::surface, items},
      {"join", {"d", "attribute"}, reads::everything, join},
      {"last", {}, reads::little, item_at<-1>},
      {"length", {}, reads::little, length},
      {"list", {}, reads::surface, listify},
      {"lower",
       {},
       reads::everything,
       [](const invocation& call) { return as_method("lower", call); }},
      {"map", {"attribute", "default", "*"}, reads::surface, map},
      {"reject", {"*"}, reads::surface, choose<false, false>},
      {"rejectattr", {"*"}, reads::surface, choose<false, true>},
      {"replace", {"old", "new", "count"}, reads::everything, replace_as_text},
      {"reverse", {}, reads::surface, reverse},
      {"safe", {}, reads::everything, stringify},
      {"select", {"*"}, reads::surface, choose<true, false>},
      {"selectattr", {"*"}, reads::surface, choose<true, true>},
      {"sort", {"reverse", "case_sensitive", "attribute"}, reads::surface, sort},
      {"string", {}, reads::everything, stringify},
      {"title",
       {},
       reads::everything,
       [](const invocation& call) { return as_method("title", call); }},
      {"tojson", {"ensure_ascii", "indent", "separators", "sort_keys"}, reads::everything, tojson},
      {"trim",
       {"chars"},
       reads::everything,
       [](const invocation& call) { return as_method("strip", call); }},
      {"unique", {"case_sensitive", "attribute"}, reads::surface, unique},
      {"upper",
       {},
       reads::everything,
       [](const invocation& call) { return as_method("upper", call); }},
  };
  return find_in(filters, name);
}

}  // namespace troupe::jinja
