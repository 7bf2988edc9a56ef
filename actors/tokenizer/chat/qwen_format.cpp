// Qwen3.5's tool calls. They are read as a reply streams, and their arguments become JSON.
//
//   <tool_call>
//   <function=NAME>
//   <parameter=KEY>
//   VALUE
//   </parameter>
//   </function>
//   </tool_call>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/call_format.hpp"
#include "troupe/actors/tokenizer/chat/call_ids.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"

namespace troupe::tokenizer {
namespace {

constexpr auto npos = std::string_view::npos;
constexpr std::string_view function_begin = "<function=";
constexpr std::string_view function_end = "</function>";
constexpr std::string_view parameter_begin = "<parameter=";
constexpr std::string_view parameter_end = "</parameter>";

std::string quoted_json(std::string_view text) {
  return std::string(jinja::to_json(jinja::value::text(text)).bytes());
}

/// A JSON string without its quotes.
std::string escaped(std::string_view text) {
  const auto json = quoted_json(text);
  return json.substr(1, json.size() - 2);
}

/// Removes `tag` from the start of `text`, or as much of it as has arrived.
bool take(std::string_view& text, std::string_view tag) {
  const auto start = text.substr(0, tag.size());
  if (!tag.starts_with(start)) {
    return false;
  }
  text.remove_prefix(start.size());
  return true;
}

/// Whether `text` is, or may yet become, what follows a value.
bool may_follow_value(std::string_view text) {
  take(text, "\n");
  if (take(text, parameter_end)) {
    text = skip_layout(text);
    return take(text, parameter_begin) || take(text, function_end);
  }
  return take(text, function_end) && skip_layout(text).empty();
}

template <class Item>
const Item* find_named(const std::vector<Item>& items, std::string_view name) {
  const auto found =
      std::find_if(items.begin(), items.end(), [&](const Item& item) { return item.name == name; });
  return found == items.end() ? nullptr : &*found;
}

/// Accepts any number of digits, where a JSON parser stops at 64 bits.
bool is_integer(std::string_view text) {
  text.remove_prefix(text.starts_with('-') ? 1 : 0);
  return text == "0" ||
         (!text.empty() && !text.starts_with('0') && text.find_first_not_of("0123456789") == npos);
}

bool has_type(const jinja::value& given, std::string_view type) {
  using jinja::kind;
  return (type == "null" && given.is(kind::none)) ||
         (type == "boolean" && given.is(kind::boolean)) ||
         (type == "array" && given.is(kind::list)) || (type == "object" && given.is(kind::dict)) ||
         (type == "integer" && given.is(kind::integer)) ||
         (type == "number" && given.is_number() && !given.is(kind::boolean));
}

/// A whole value as JSON. `parameter` is null unless the schema allows a string.
std::string value_as_json(std::string_view text, const text_parameter* parameter) {
  auto literal = trim_end(trim_start(text));
  // The template prints these as Python does, so the model has learnt to.
  literal = literal == "True"    ? "true"
            : literal == "False" ? "false"
            : literal == "None"  ? "null"
                                 : literal;
  const auto parsed = jinja::from_json(is_integer(literal) ? "0" : literal, jinja::template_origin);
  const bool is_literal =
      parsed && !parsed->is(jinja::kind::text) &&
      (parameter == nullptr ||
       std::any_of(parameter->other_types.begin(), parameter->other_types.end(),
                   [&](const std::string& type) { return has_type(*parsed, type); }));
  return is_literal ? std::string(literal) : quoted_json(text);
}

/// Only the outermost tags are tokens. A value has no quotes, so the tool's schema tells a string
/// from a number. One that can only be a string streams; any other is held until it ends. Nor is a
/// value escaped, so a closing tag ends it only if the format's next tag or the call's end follows.
/// Missing closing tags are forgiven, and text that belongs to no value is content.
class qwen_reply_parser final : public reply_parser {
public:
  /// `rules` outlive the parser.
  qwen_reply_parser(marker_pair call, const reply_rules& rules) : call_(call), rules_(rules) {}

  bool is_marker(token_id token) const override {
    return token == call_.end || (token == call_.begin && place_ != place::value);
  }

  std::optional<call_opening> opening_of(token_id token) const override {
    return token == call_.begin ? std::optional(call_opening{"<tool_call>", function_begin})
                                : std::nullopt;
  }

  void read_marker(token_id token, generation_delta& parts) override {
    close_call(parts);
    if (token == call_.begin) {
      place_ = place::header;
    }
  }

  void read_text(std::string_view text, generation_delta& parts) override {
    while (!text.empty()) {
      const auto piece = text.substr(0, std::min(text.find('>'), text.size()) + 1);
      text.remove_prefix(piece.size());
      read_piece(piece, parts);
    }
  }

  void read_end(generation_delta& parts) override {
    close_call(parts);
    add_text(parts, content_.flush());
  }

  void read_cut(generation_delta& parts) override {
    if (place_ == place::content) {
      add_text(parts, content_.flush());
    }
  }

private:
  enum class place : std::uint8_t { content, header, between_values, value };

  /// Takes text up to and including a ">", or without one.
  void read_piece(std::string_view piece, generation_delta& parts) {
    if (place_ == place::content) {
      add_text(parts, content_.push(piece));
      return;
    }
    const bool opens_line = std::exchange(at_value_start_, false) && piece.starts_with('\n');
    held_ += piece.substr(opens_line ? 1 : 0);
    if (place_ == place::value) {
      read_value(parts);
    } else if (piece.ends_with('>') && place_ == place::header) {
      read_header(parts);
    } else if (piece.ends_with('>')) {
      read_tag(parts);
    }
  }

  void read_header(generation_delta& parts) {
    const auto tag = trim_start(std::string_view(held_).substr(0, held_.size() - 1));
    const std::string name(tag.starts_with(function_begin)
                               ? trim_end(trim_start(tag.substr(function_begin.size())))
                               : "");
    if (name.empty()) {
      close_call(parts);
      return;
    }
    add_call(parts, {calls_, format_call_id(name, rules_.first_call_number + calls_), name, "{"});
    tool_ = find_named(rules_.tools, name);
    ++calls_;
    content_.trim_here();
    held_.clear();
    has_values_ = false;
    place_ = place::between_values;
  }

  void read_tag(generation_delta& parts) {
    const auto text = std::exchange(held_, {});
    if (text.ends_with(function_end)) {
      stray_ += text.substr(0, text.size() - function_end.size());
      close_call(parts);
    } else if (const auto start = text.find(parameter_begin); start != npos) {
      stray_ += text.substr(0, start);
      const auto key = std::string_view(text).substr(start + parameter_begin.size());
      open_value(trim_end(trim_start(key.substr(0, key.size() - 1))), parts);
    } else {
      stray_ += text;
    }
  }

  void read_value(generation_delta& parts) {
    std::size_t decided = 0;
    while (!may_follow_value(std::string_view(held_).substr(decided))) {
      ++decided;
    }
    add_to_value(std::string_view(held_).substr(0, decided), parts);
    held_.erase(0, decided);

    const auto next_tag = std::min(held_.find(parameter_begin), held_.find(function_end));
    if (next_tag != npos && trim_start(held_).starts_with(parameter_end)) {
      held_.erase(0, next_tag);
      close_value(parts);
      if (held_.ends_with('>')) {
        read_tag(parts);
      }
    }
  }

  void open_value(std::string_view key, generation_delta& parts) {
    parameter_ = tool_ == nullptr ? nullptr : find_named(tool_->text_parameters, key);
    add_arguments(std::exchange(has_values_, true) ? ", " : "", parts);
    add_arguments(quoted_json(key) + (streams_value() ? ": \"" : ": "), parts);
    at_value_start_ = true;
    place_ = place::value;
  }

  void add_to_value(std::string_view text, generation_delta& parts) {
    if (streams_value()) {
      add_arguments(escaped(text), parts);
    } else {
      value_ += text;
    }
  }

  void close_value(generation_delta& parts) {
    add_arguments(streams_value() ? "\"" : value_as_json(value_, parameter_), parts);
    value_.clear();
    at_value_start_ = false;
    place_ = place::between_values;
  }

  void close_call(generation_delta& parts) {
    if (place_ == place::value) {
      const auto rest = std::exchange(held_, {});
      const bool is_layout = rest == "\n" || rest.find('>') != npos;
      add_to_value(is_layout ? "" : rest, parts);
      close_value(parts);
    }
    if (place_ == place::between_values) {
      add_arguments("}", parts);
    }
    add_text(parts, content_.push(trim_end(std::exchange(stray_, {}))));
    add_text(parts, content_.push(std::exchange(held_, {})));
    place_ = place::content;
  }

  void add_arguments(std::string_view json, generation_delta& parts) const {
    add_call(parts, {.index = calls_ - 1, .arguments = std::string(json)});
  }

  bool streams_value() const { return parameter_ != nullptr && parameter_->other_types.empty(); }

  marker_pair call_;
  const reply_rules& rules_;
  place place_ = place::content;
  trimmed_stream content_;
  std::string held_;   ///< Of a header or tag, or what may follow the value.
  std::string value_;  ///< Unless it streams.
  std::string stray_;  ///< Content from inside a call, which follows it.
  std::int32_t calls_ = 0;
  const tool_signature* tool_ = nullptr;  ///< Null if the call is of a tool that was not offered.
  bool has_values_ = false;
  bool at_value_start_ = false;
  const text_parameter* parameter_ = nullptr;  ///< Null unless the value may be a string.
};

class qwen_format final : public call_format {
public:
  explicit qwen_format(marker_pair call) : call_(call) {}

  std::vector<marker_pair> brackets() const override { return {call_}; }

  jinja::traced_text opening(std::string_view name, std::int32_t /*number*/) const override {
    // The "=" is left to the model, whose token for it takes in the start of the name.
    jinja::traced_text text("<tool_call>\n<function");
    if (!name.empty()) {
      text.append(fmt::format("={}>\n", name), client_origin);
    }
    return text;
  }

  std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const override {
    return std::make_unique<qwen_reply_parser>(call_, rules);
  }

private:
  marker_pair call_;
};

}  // namespace

std::unique_ptr<const call_format> make_qwen_format(marker_pair call) {
  return std::make_unique<qwen_format>(call);
}

}  // namespace troupe::tokenizer
