// Tests, methods and functions. The filters are in filters.cpp.
#include "troupe/actors/tokenizer/jinja/builtins.hpp"

#include <algorithm>
#include <array>
#include <ctime>

#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/actors/tokenizer/jinja/strings.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::jinja {
namespace {

using reads = builtin::reads;

/// Jinja's sandbox has the same limit.
constexpr std::size_t max_range_items = 100000;
/// Of a template's own error, which may quote a client's text.
constexpr std::size_t max_message_bytes = 500;

template <kind... Kinds>
value is_of_kind(const invocation& call) {
  return value::boolean((call.subject.is(Kinds) || ...));
}

template <char... Symbol>
value compares(const invocation& call) {
  static constexpr std::array symbol{Symbol...};
  return value::boolean(compare({symbol.data(), symbol.size()}, call.subject, call[0], call.work));
}

template <bool Truth>
value is_boolean(const invocation& call) {
  return value::boolean(call.subject.is(kind::boolean) && call.subject.is_true() == Truth);
}

value has_remainder(const invocation& call, const value& divisor, std::int64_t remainder) {
  return value::boolean(calculate("%", call.subject, divisor, call.work) ==
                        value::integer(remainder));
}

std::vector<builtin> make_tests() {
  // An undefined value acts as an empty sequence.
  constexpr auto is_sequence =
      is_of_kind<kind::undefined, kind::text, kind::list, kind::tuple, kind::dict>;
  std::vector<builtin> tests{
      {"defined",
       {},
       reads::little,
       [](const invocation& call) { return value::boolean(call.subject.is_defined()); }},
      {"undefined", {}, reads::little, is_of_kind<kind::undefined>},
      {"none", {}, reads::little, is_of_kind<kind::none>},
      {"boolean", {}, reads::little, is_of_kind<kind::boolean>},
      {"true", {}, reads::little, is_boolean<true>},
      {"false", {}, reads::little, is_boolean<false>},
      {"integer", {}, reads::little, is_of_kind<kind::integer, kind::large_integer>},
      {"float", {}, reads::little, is_of_kind<kind::real>},
      {"number",
       {},
       reads::little,
       [](const invocation& call) { return value::boolean(call.subject.is_number()); }},
      {"string", {}, reads::little, is_of_kind<kind::text>},
      {"mapping", {}, reads::little, is_of_kind<kind::dict>},
      {"sequence", {}, reads::little, is_sequence},
      {"iterable", {}, reads::little, is_sequence},
      {"even",
       {},
       reads::little,
       [](const invocation& call) { return has_remainder(call, value::integer(2), 0); }},
      {"odd",
       {},
       reads::little,
       [](const invocation& call) { return has_remainder(call, value::integer(2), 1); }},
      {"divisibleby",
       {"num"},
       reads::little,
       [](const invocation& call) { return has_remainder(call, call[0], 0); }},
  };
  const auto add_comparison = [&](std::initializer_list<std::string_view> names, auto run) {
    for (const auto name : names) {
      tests.push_back({name, {"other"}, reads::little, run});
    }
  };
  add_comparison({"==", "eq", "equalto"}, compares<'=', '='>);
  add_comparison({"!=", "ne"}, compares<'!', '='>);
  add_comparison({"<", "lt", "lessthan"}, compares<'<'>);
  add_comparison({"<=", "le"}, compares<'<', '='>);
  add_comparison({">", "gt", "greaterthan"}, compares<'>'>);
  add_comparison({">=", "ge"}, compares<'>', '='>);
  add_comparison({"in"}, compares<'i', 'n'>);
  return tests;
}

std::optional<std::string_view> optional_bytes(const value& given) {
  return given.is_defined() && !given.is(kind::none) ? std::optional(given.as_bytes())
                                                     : std::nullopt;
}

template <sides Where>
value stripped(const invocation& call) {
  const auto& text = call.subject.as_text();
  return value(text.slice(strip(text.bytes(), Where, optional_bytes(call[0]))));
}

template <letter_case Wanted>
value in_case(const invocation& call) {
  return value(change_case(call.subject.as_text(), Wanted));
}

/// `startswith` and `endswith`, which take one string or a tuple of them.
template <sides Where>
value has_at_edge(const invocation& call) {
  const auto text = call.subject.as_bytes();
  const auto parts = call[0].is(kind::tuple) ? call[0].as_list() : value::list{call[0]};
  call.work.spend(call[0].deep_cost());
  return value::boolean(std::any_of(parts.begin(), parts.end(), [&](const value& part) {
    return Where == sides::left ? text.starts_with(part.as_bytes())
                                : text.ends_with(part.as_bytes());
  }));
}

value split_string(const invocation& call) {
  const auto most = call[1].is_defined() ? call[1].as_integer() : -1;
  value parts(split(call.subject.as_text(), optional_bytes(call[0]), most));
  call.work.spend(8 * parts.shallow_cost());  // Each is a string of its own.
  return parts;
}

value replace_in_string(const invocation& call) {
  const auto most = call[2].is_defined() ? call[2].as_integer() : -1;
  return value(replace(call.subject.as_text(), call[0].as_bytes(), call[1].as_text(), most));
}

/// `find` and `rfind`, within the characters that the slice `[start:end]` has.
template <sides From>
value find_in_string(const invocation& call) {
  auto rest = call.subject.as_bytes();
  const auto length = count_characters(rest);
  const auto index_of = [&](const value& given, std::int64_t fallback) {
    const auto index = given.is_defined() && !given.is(kind::none) ? given.as_integer() : fallback;
    return index < 0 ? std::max<std::int64_t>(index + length, 0) : index;
  };
  const auto start = index_of(call[1], 0);
  const auto end = std::min(index_of(call[2], length), length);
  if (start > end) {
    return value::integer(-1);
  }
  const auto skip = [&](std::int64_t count) {
    for (; count > 0; --count) {
      take_character(rest);
    }
    return rest.data();
  };
  const auto* first = skip(start);
  const std::string_view text(first, skip(end - start));
  const auto part = call[0].as_bytes();
  // The last match is the first in the reversed text, which is found in linear time too.
  const auto offset = From == sides::left ? find_part(text, part)
                                          : find_part(std::string(text.rbegin(), text.rend()),
                                                      std::string(part.rbegin(), part.rend()));
  if (offset == std::string_view::npos) {
    return value::integer(-1);
  }
  return value::integer(start +
                        count_characters(text.substr(
                            0, From == sides::left ? offset : text.size() - offset - part.size())));
}

value count_in(const invocation& call) {
  if (call.subject.is_list()) {
    call.work.spend(call.subject.deep_cost());
    return value::integer(std::ranges::count(call.subject.as_list(), call[0]));
  }
  const auto text = call.subject.as_bytes();
  const auto part = call[0].as_bytes();
  if (part.empty()) {
    return value::integer(count_characters(text) + 1);
  }
  std::int64_t count = 0;
  for (auto at = find_part(text, part); at != text.npos;
       at = find_part(text, part, at + part.size())) {
    ++count;
  }
  return value::integer(count);
}

/// `removeprefix` and `removesuffix`.
template <sides Where>
value without_edge(const invocation& call) {
  auto kept = call.subject.as_bytes();
  if (const auto part = call[0].as_bytes(); Where == sides::left && kept.starts_with(part)) {
    kept.remove_prefix(part.size());
  } else if (Where == sides::right && kept.ends_with(part)) {
    kept.remove_suffix(part.size());
  }
  return value(call.subject.as_text().slice(kept));
}

value join_strings(const invocation& call) {
  const auto items = items_of(call[0], call.work);
  traced_text text;
  for (const auto& item : items.as_list()) {
    if (&item != items.as_list().data()) {
      text.append(call.subject.as_text());
    }
    text.append(item.as_text());
  }
  return value(std::move(text));
}

value get_member(const invocation& call) {
  call.work.spend(call[0].shallow_cost());
  if (auto member = call.subject.find(call[0]); member.is_defined() || call.arguments.size() > 1) {
    return member.is_defined() ? member : call[1];
  }
  return value::none();
}

template <bool Keys, bool Values>
value list_members(const invocation& call) {
  value::list items;
  for (const auto& [key, member] : call.subject.as_dict()) {
    call.work.spend(Keys && Values ? 8 : 1);
    items.push_back(Keys && Values ? value(value::list{key, member}, kind::tuple)
                    : Keys         ? key
                                   : member);
  }
  return value(std::move(items));
}

value make_range(const invocation& call) {
  const bool has_start = call[1].is_defined();
  const auto stop = call[has_start ? 1 : 0].as_integer();
  const auto step = call[2].is_defined() ? call[2].as_integer() : 1;
  value::list items;
  for (auto next = has_start ? call[0].as_integer() : 0; step < 0 ? next > stop : next < stop;) {
    if (items.size() == max_range_items) {
      throw fault("a range is too long");
    }
    items.push_back(value::integer(next));
    if (__builtin_add_overflow(next, step, &next)) {
      break;
    }
  }
  return value(std::move(items));
}

value raise_exception(const invocation& call) {
  throw fault(std::string(to_text(call[0]).as_bytes().substr(0, max_message_bytes)));
}

value format_now(const invocation& call) {
  const auto now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  const auto& format = call[0].as_text();
  const auto size =
      std::strftime(text.data(), text.size(), std::string(format.bytes()).c_str(), &local);
  return value::text({text.data(), size},
                     format.given().empty() ? template_origin : format.given().front().source);
}

}  // namespace

value builtin::operator()(const invocation& call) const {
  if (cost == reads::little) {
    return run(call);
  }
  const auto pay_for = [&](const value& input) {
    call.work.spend(cost == reads::surface ? input.shallow_cost() : input.deep_cost());
  };
  pay_for(call.subject);
  std::for_each(call.arguments.begin(), call.arguments.end(), pay_for);
  return call.work.paid(run(call));
}

const builtin* find_in(std::span<const builtin> table, std::string_view name) {
  const auto found =
      std::find_if(table.begin(), table.end(), [&](const auto& each) { return each.name == name; });
  return found == table.end() ? nullptr : &*found;
}

const builtin* find_test(std::string_view name) {
  static const auto tests = make_tests();
  return find_in(tests, name);
}

const builtin* find_method(std::string_view name) {
  static const std::vector<builtin> methods{
      {"strip", {"chars"}, reads::surface, stripped<sides::both>},
      {"lstrip", {"chars"}, reads::surface, stripped<sides::left>},
      {"rstrip", {"chars"}, reads::surface, stripped<sides::right>},
      {"lower", {}, reads::surface, in_case<letter_case::lower>},
      {"upper", {}, reads::surface, in_case<letter_case::upper>},
      {"capitalize", {}, reads::surface, in_case<letter_case::capitalized>},
      {"title", {}, reads::surface, in_case<letter_case::title>},
      {"startswith", {"prefix"}, reads::little, has_at_edge<sides::left>},
      {"endswith", {"suffix"}, reads::little, has_at_edge<sides::right>},
      {"split", {"sep", "maxsplit"}, reads::surface, split_string},
      {"replace", {"old", "new", "count"}, reads::surface, replace_in_string},
      {"find", {"sub", "start", "end"}, reads::surface, find_in_string<sides::left>},
      {"rfind", {"sub", "start", "end"}, reads::surface, find_in_string<sides::right>},
      {"count", {"sub"}, reads::surface, count_in},
      {"removeprefix", {"prefix"}, reads::surface, without_edge<sides::left>},
      {"removesuffix", {"suffix"}, reads::surface, without_edge<sides::right>},
      {"join", {"iterable"}, reads::surface, join_strings},
      {"get", {"key", "default"}, reads::little, get_member},
      {"items", {}, reads::surface, list_members<true, true>},
      {"keys", {}, reads::surface, list_members<true, false>},
      {"values", {}, reads::surface, list_members<false, true>},
  };
  return find_in(methods, name);
}

const builtin* find_function(std::string_view name) {
  static const std::vector<builtin> functions{
      {"range", {"start", "stop", "step"}, reads::surface, make_range},
      {"raise_exception", {"message"}, reads::everything, raise_exception},
      {"strftime_now", {"format"}, reads::surface, format_now},
  };
  return find_in(functions, name);
}

}  // namespace troupe::jinja
