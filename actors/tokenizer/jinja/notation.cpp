#include "troupe/actors/tokenizer/jinja/notation.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>
#include <simdjson.h>
#include <utf8proc.h>

#include "troupe/actors/tokenizer/jinja/operators.hpp"
#include "troupe/config/support/utf8.hpp"

namespace troupe::jinja {
namespace {

/// Indentation can make a deep value's text hundreds of times longer, so it is charged dearly.
constexpr std::int64_t steps_per_indented_byte = 8;
/// What a string, list or dict takes on the heap besides its contents.
constexpr std::size_t heap_block_bytes = 128;

std::string format_number(const value& number) {
  if (number.is(kind::integer)) {
    return std::to_string(number.number());
  }
  if (number.is(kind::large_integer)) {
    return std::to_string(static_cast<std::uint64_t>(number.number()));
  }
  const auto digits = fmt::format("{}", number.as_real());
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

/// Writes a string between quotes. `escape` returns what stands for a character, or nothing.
template <class Escape>
void write_quoted(const traced_text& text, std::string_view quote, traced_text& output,
                  Escape escape) {
  output.append(quote);
  text.for_each_run(text.bytes(), [&](std::string_view run, origin source) {
    for (auto rest = run; !rest.empty();) {
      const auto plain = run.substr(0, run.size() - rest.size());
      if (const std::string escaped = escape(take_character(rest)); !escaped.empty()) {
        output.append(plain, source);
        output.append(escaped, source);
        run = rest;
      }
    }
    output.append(run, source);
  });
  output.append(quote);
}

/// A backslash and the letter that is at the place of `character` in `escaped`, or nothing.
std::string short_escape(char32_t character, std::u32string_view escaped,
                         std::string_view letters) {
  const auto index = escaped.find(character);
  return index == std::u32string_view::npos ? "" : std::string{'\\', letters[index]};
}

bool is_printable(char32_t character) {
  const char group = *utf8proc_category_string(static_cast<utf8proc_int32_t>(character));
  return character == ' ' || (group != 'C' && group != 'Z');
}

void write_string_repr(const traced_text& text, traced_text& output) {
  const auto has = [&](char quote) { return text.bytes().find(quote) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  write_quoted(text, quote, output, [&](std::uint32_t character) {
    if (character == static_cast<unsigned char>(quote.front())) {
      return fmt::format("\\{}", quote);
    }
    auto escaped = short_escape(character, U"\\\n\r\t", "\\nrt");
    if (!escaped.empty() || is_printable(character)) {
      return escaped;
    }
    return character < 0x100     ? fmt::format("\\x{:02x}", character)
           : character < 0x10000 ? fmt::format("\\u{:04x}", character)
                                 : fmt::format("\\U{:08x}", character);
  });
}

void write_repr(const value& item, traced_text& output) {
  const char* separator = "";
  if (item.is(kind::text)) {
    write_string_repr(item.as_text(), output);
  } else if (item.is_list()) {
    output.append(item.is(kind::list) ? "[" : "(");
    for (const auto& each : item.as_list()) {
      output.append(std::exchange(separator, ", "));
      write_repr(each, output);
    }
    output.append(item.is(kind::list) ? "]" : item.as_list().size() == 1 ? ",)" : ")");
  } else if (item.is(kind::dict)) {
    output.append("{");
    for (const auto& [key, member] : item.as_dict()) {
      output.append(std::exchange(separator, ", "));
      write_repr(key, output);
      output.append(": ");
      write_repr(member, output);
    }
    output.append("}");
  } else if (item.is(kind::boolean)) {
    output.append(item.is_true() ? "True" : "False");
  } else if (item.is_number()) {
    output.append(format_number(item));
  } else if (item.is(kind::none) || !item.is_defined()) {
    output.append(item.is_defined() ? "None" : "Undefined");
  } else {
    throw fault(fmt::format("{} cannot be printed", item.description()));
  }
}

bool has_lesser_key(const value::member& left, const value::member& right) {
  return is_less(left.first, right.first);
}

class json_writer {
public:
  json_writer(const json_style& style, traced_text& output) : style_(style), output_(output) {}

  void write(const value& item) {
    if (item.is(kind::text)) {
      write_string(item.as_text());
    } else if (item.is_list()) {
      write_all("[]", item.as_list(), [&](const value& each) { write(each); });
    } else if (item.is(kind::dict)) {
      write_dict(item.as_dict());
    } else if (item.is(kind::boolean)) {
      output_.append(item.is_true() ? "true" : "false");
    } else if (item.is_number() && std::isfinite(item.as_real())) {
      output_.append(format_number(item));
    } else if (item.is(kind::none)) {
      output_.append("null");
    } else {
      throw fault(fmt::format("{} cannot be written as JSON", item.description()));
    }
  }

private:
  void write_string(const traced_text& text) {
    write_quoted(text, "\"", output_, [&](std::uint32_t character) {
      auto escaped = short_escape(character, U"\"\\\b\f\n\r\t", "\"\\bfnrt");
      if (!escaped.empty() || (character >= ' ' && (character <= '~' || !style_.ensure_ascii))) {
        return escaped;
      }
      return character < 0x10000 ? fmt::format("\\u{:04x}", character)
                                 : fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10U),
                                               0xDC00 + (character & 0x3FFU));
    });
  }

  void write_dict(std::vector<value::member> members) {
    if (style_.sort_keys) {
      std::sort(members.begin(), members.end(), has_lesser_key);
    }
    write_all("{}", members, [&](const value::member& each) {
      write(to_text(each.first));
      output_.append(style_.key_separator);
      write(each.second);
    });
  }

  template <class Items, class Write>
  void write_all(std::string_view brackets, const Items& items, Write write_one) {
    output_.append(brackets.substr(0, 1));
    if (!items.empty()) {
      ++depth_;
      for (const auto& item : items) {
        if (&item != items.data()) {
          output_.append(style_.item_separator);
        }
        break_line();
        write_one(item);
      }
      --depth_;
      break_line();
    }
    output_.append(brackets.substr(1));
  }

  void break_line() {
    if (style_.indent) {
      if (style_.work != nullptr) {
        style_.work->spend(depth_ * std::ssize(style_.indent->bytes()) * steps_per_indented_byte);
      }
      output_.append("\n");
      for (int level = 0; level < depth_ && style_.indent->size() > 0; ++level) {
        output_.append(*style_.indent);
      }
    }
  }

  const json_style& style_;
  traced_text& output_;
  int depth_ = 0;
};

/// Makes values of a parsed text, whose depth the parser has bounded.
struct json_converter {
  origin source;
  bool sorts_keys;
  std::size_t& memory;

  void charge(std::size_t bytes) const {
    if ((memory += bytes) > max_json_memory) {
      throw fault(
          fmt::format("it is given more JSON values than fit in {} MiB", max_json_memory >> 20U));
    }
  }

  value make_text(std::string_view bytes) const {
    charge(heap_block_bytes);
    return value::text(bytes, source);
  }

  value make_list(simdjson::dom::array given) const {
    charge(heap_block_bytes + given.size() * sizeof(value));
    value::list items;
    items.reserve(given.size());
    for (const auto item : given) {
      items.push_back(convert(item));
    }
    return value(std::move(items));
  }

  value make_dict(simdjson::dom::object given) const {
    charge(heap_block_bytes + given.size() * sizeof(value::member));
    std::vector<value::member> members;
    members.reserve(given.size());
    for (const auto [key, item] : given) {
      members.emplace_back(make_text(key), convert(item));
    }
    if (sorts_keys) {
      std::stable_sort(members.begin(), members.end(), has_lesser_key);
    }
    return value::dict(std::move(members));
  }

  value convert(simdjson::dom::element given) const {
    using simdjson::dom::element_type;
    switch (given.type()) {
      case element_type::ARRAY:
        return make_list(simdjson::dom::array(given));
      case element_type::OBJECT:
        return make_dict(simdjson::dom::object(given));
      case element_type::STRING:
        return make_text(std::string_view(given));
      case element_type::INT64:
        return value::integer(static_cast<std::int64_t>(given));
      case element_type::UINT64:
        return value::from_unsigned(static_cast<std::uint64_t>(given));
      case element_type::DOUBLE:
        return value::real(static_cast<double>(given));
      case element_type::BOOL:
        return value::boolean(static_cast<bool>(given));
      default:
        return value::none();
    }
  }
};

}  // namespace

void write_text(const value& item, traced_text& output) {
  if (item.is(kind::text)) {
    output.append(item.as_text());
  } else if (item.is_defined()) {
    write_repr(item, output);
  }
}

value to_text(const value& item) {
  if (item.is(kind::text)) {
    return item;
  }
  traced_text text;
  write_text(item, text);
  return value(std::move(text));
}

traced_text to_json(const value& item, const json_style& style) {
  traced_text json;
  json_writer(style, json).write(item);
  return json;
}

std::optional<value> json_reader::read(std::string_view json, bool sorts_keys) {
  simdjson::dom::parser parser;
  const simdjson::padded_string padded(json);
  simdjson::dom::element root;
  if (parser.parse(padded).get(root) != simdjson::SUCCESS) {
    return std::nullopt;
  }
  return json_converter{source_, sorts_keys, memory_}.convert(root);
}

}  // namespace troupe::jinja
