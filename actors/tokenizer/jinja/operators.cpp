#include "troupe/actors/tokenizer/jinja/operators.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/actors/tokenizer/jinja/strings.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::jinja {
namespace {

/// Holding a character as a string of its own takes about this many steps' worth of memory.
constexpr std::int64_t steps_per_character = 8;

value calculate_integers(std::string_view symbol, std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (left == std::numeric_limits<std::int64_t>::min() && right == -1) {
    overflows = true;
  } else {
    // Python rounds a quotient down, and C++ towards zero.
    const bool differs = left % right != 0 && (left < 0) != (right < 0);
    result =
        symbol == "%" ? left % right + (differs ? right : 0) : left / right - (differs ? 1 : 0);
  }
  if (overflows) {
    throw fault("an integer has more than 64 bits");
  }
  return value::integer(result);
}

double calculate_reals(std::string_view symbol, double left, double right) {
  if (symbol == "+" || symbol == "-") {
    return symbol == "+" ? left + right : left - right;
  }
  if (symbol == "*" || symbol == "/") {
    return symbol == "*" ? left * right : left / right;
  }
  const double truncated = std::fmod(left, right);
  const double rest = truncated != 0 && (left < 0) != (right < 0) ? truncated + right : truncated;
  return symbol == "%" ? rest : std::round((left - rest) / right);
}

value calculate_numbers(std::string_view symbol, const value& left, const value& right) {
  if ((symbol.starts_with('/') || symbol == "%") && !right.is_true()) {
    throw fault("a number is divided by zero");
  }
  if (left.is_integer() && right.is_integer() && symbol != "/") {
    return calculate_integers(symbol, left.number(), right.number());
  }
  return value::real(calculate_reals(symbol, left.as_real(), right.as_real()));
}

value concatenate(const value& left, const value& right, budget& work) {
  work.spend(left.deep_cost() + right.deep_cost());
  traced_text text;
  write_text(left, text);
  write_text(right, text);
  return value(std::move(text));
}

value repeat(const value& sequence, std::int64_t times, budget& work) {
  traced_text text;
  value::list items;
  for (; times > 0; --times) {
    work.spend(1 + sequence.shallow_cost());
    if (sequence.is_list()) {
      for (const auto& item : sequence.as_list()) {
        push(item, items);
      }
    } else {
      text.append(sequence.as_text());
    }
  }
  return sequence.is_list() ? value(std::move(items), sequence.kind()) : value(std::move(text));
}

bool contains(const value& whole, const value& part, budget& work) {
  work.spend(part.shallow_cost());
  if (whole.is(kind::dict)) {
    return whole.find(part).is_defined();
  }
  work.spend(whole.shallow_cost());
  if (whole.is(kind::text)) {
    return find_part(whole.as_bytes(), part.as_bytes()) != std::string_view::npos;
  }
  return whole.is_defined() &&
         std::any_of(whole.as_list().begin(), whole.as_list().end(),
                     [&](const value& each) { return compare("==", each, part, work); });
}

value loop_attribute(const value& loop, std::string_view name) {
  const auto& items = loop.loop_items();
  const auto index = loop.number();
  const auto left = std::ssize(items) - index;
  if (name == "index" || name == "index0") {
    return value::integer(name == "index" ? index + 1 : index);
  }
  if (name == "revindex" || name == "revindex0") {
    return value::integer(name == "revindex" ? left : left - 1);
  }
  if (name == "first" || name == "last") {
    return value::boolean(name == "first" ? index == 0 : left == 1);
  }
  if (name == "previtem" || name == "nextitem") {
    const auto other = name == "previtem" ? index - 1 : index + 1;
    return other >= 0 && other < std::ssize(items) ? items[other] : value();
  }
  return name == "length" ? value::integer(std::ssize(items)) : value();
}

/// In Jinja a dict's methods hide members of the same name, such as a JSON schema's `items`.
bool is_dict_method(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

/// The characters from `first` up to `last`, found without taking the text apart.
value substring(const traced_text& text, std::int64_t first, std::int64_t last) {
  const auto skip = [](std::string_view rest, std::int64_t count) {
    for (; count > 0; --count) {
      take_character(rest);
    }
    return rest;
  };
  const auto tail = skip(text.bytes(), first);
  return value(text.slice(tail.substr(0, tail.size() - skip(tail, last - first).size())));
}

std::int64_t length_of(const value& sequence, budget& work) {
  if (sequence.is(kind::text)) {
    work.spend(sequence.shallow_cost());
    return count_characters(sequence.as_bytes());
  }
  return std::ssize(sequence.as_list());
}

}  // namespace

value calculate(std::string_view symbol, const value& left, const value& right, budget& work) {
  if (symbol == "~" || (symbol == "+" && left.is(kind::text) && right.is(kind::text))) {
    return concatenate(left, right, work);
  }
  if (left.is_number() && right.is_number()) {
    return calculate_numbers(symbol, left, right);
  }
  if (symbol == "+" && left.is_list() && left.kind() == right.kind()) {
    auto items = left.as_list();
    items.insert(items.end(), right.as_list().begin(), right.as_list().end());
    return work.paid(value(std::move(items), left.kind()));
  }
  if (const auto& [sequence, times] =
          left.is_integer() ? std::tie(right, left) : std::tie(left, right);
      symbol == "*" && times.is_integer() && (sequence.is_list() || sequence.is(kind::text))) {
    return repeat(sequence, times.number(), work);
  }
  throw fault(fmt::format("{} does not apply to {} and {}", symbol, left.description(),
                          right.description()));
}

bool compare(std::string_view symbol, const value& left, const value& right, budget& work) {
  if (symbol.ends_with("in")) {
    return contains(right, left, work) == (symbol == "in");
  }
  work.spend(std::min(left.deep_cost(), right.deep_cost()));
  if (symbol == "==" || symbol == "!=") {
    return (left == right) == (symbol == "==");
  }
  return (symbol.starts_with('<') ? is_less(left, right) : is_less(right, left)) ||
         (symbol.ends_with('=') && left == right);
}

value attribute_of(const value& owner, std::string_view name) {
  switch (owner.kind()) {
    case kind::undefined:
      throw fault(fmt::format("an undefined value has no attribute {}", name));
    case kind::dict:
      return is_dict_method(name) ? value::function() : owner.find(name);
    case kind::loop:
      return loop_attribute(owner, name);
    default:
      return {};
  }
}

value item_of(const value& owner, const value& key, budget& work) {
  work.spend(key.shallow_cost());
  if (auto member = owner.is(kind::dict) ? owner.find(key) : value(); member.is_defined()) {
    return member;
  }
  if (key.is(kind::text)) {
    return attribute_of(owner, key.as_bytes());
  }
  if (!owner.is_defined()) {
    throw fault("an undefined value has no items");
  }
  if (!key.is_integer() || !(owner.is_list() || owner.is(kind::text))) {
    return {};
  }
  const auto length = length_of(owner, work);
  const auto index = key.number() < 0 ? key.number() + length : key.number();
  if (index < 0 || index >= length) {
    return {};
  }
  return owner.is_list() ? owner.as_list()[index] : substring(owner.as_text(), index, index + 1);
}

value slice_of(const value& owner, const value& start, const value& stop, const value& step,
               budget& work) {
  const auto length = length_of(owner, work);
  const auto stride =
      step.is(kind::none) ? 1 : std::clamp(step.as_integer(), -length - 1, length + 1);
  if (stride == 0) {
    throw fault("a slice has the step 0");
  }
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const auto highest = length + lowest;
  const auto bound = [&](const value& given, std::int64_t fallback) {
    if (given.is(kind::none)) {
      return fallback;
    }
    const auto index = given.as_integer();
    return std::clamp(index < 0 ? index + length : index, lowest, highest);
  };
  const auto first = bound(start, stride > 0 ? lowest : highest);
  const auto last = bound(stop, stride > 0 ? highest : lowest);
  if (owner.is(kind::text) && stride == 1) {
    return substring(owner.as_text(), first, last);
  }
  const auto all = items_of(owner, work);
  value::list chosen;
  traced_text text;
  for (auto index = first; stride > 0 ? index < last : index > last; index += stride) {
    if (owner.is_list()) {
      chosen.push_back(all.as_list()[index]);
    } else {
      text.append(all.as_list()[index].as_text());
    }
  }
  return work.paid(owner.is_list() ? value(std::move(chosen), owner.kind())
                                   : value(std::move(text)));
}

value items_of(const value& sequence, budget& work) {
  if (sequence.is_list()) {
    return sequence;
  }
  value::list items;
  if (sequence.is(kind::text)) {
    work.spend(std::ssize(sequence.as_bytes()) * steps_per_character);
    items = split_characters(sequence.as_text());
  } else if (sequence.is(kind::dict)) {
    for (const auto& member : sequence.as_dict()) {
      items.push_back(member.first);
    }
  } else if (sequence.is_defined()) {
    throw fault(fmt::format("{} has no items to walk over", sequence.description()));
  }
  return work.paid(value(std::move(items)));
}

}  // namespace troupe::jinja
