// The tool calls of Qwen2.5, Qwen3 and Qwen3-Next, which come from Nous Research's Hermes:
//
//   <tool_call>
//   {"name": NAME, "arguments": {...}}
//   </tool_call>

#include "troupe/actors/tokenizer/chat/json_call.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"

namespace troupe::tokenizer {
namespace {

using schema::literal;
using schema::token;

constexpr std::string_view call_begin = "<tool_call>";
constexpr std::string_view call_end = "</tool_call>";

/// A call is held until it ends, and stays text if it turns out to be none. A marker inside one of
/// its strings is part of that string.
class hermes_reply_parser final : public reply_parser {
public:
  /// `rules` outlive the parser.
  hermes_reply_parser(marker_pair call, const reply_rules& rules) : call_(call), rules_(rules) {}

  bool is_marker(token_id id) const override { return id == call_.begin || id == call_.end; }

  std::optional<call_opening> opening_of(token_id id) const override {
    return id == call_.begin ? std::optional(call_opening{call_begin, "{"}) : std::nullopt;
  }

  bool is_in_arguments() const override { return is_in_string_; }

  void read_marker(token_id id, generation_delta& parts) override {
    const auto name = id == call_.begin ? call_begin : call_end;
    const bool has_closed_call = !is_in_string_ && close_call(parts);
    if (is_in_string_ || (id == call_.end && !has_closed_call)) {
      read_text(name, parts);
    } else if (id == call_.begin) {
      held_.emplace();
    }
  }

  void read_text(std::string_view text, generation_delta& parts) override {
    if (!held_) {
      add_text(parts, content_.push(text));
      return;
    }
    *held_ += text;
    if (const auto solid = trim_start(text); !has_brace_ && !solid.empty()) {
      has_brace_ = solid.starts_with('{');
      if (!has_brace_) {
        release_as_text(parts);
        return;
      }
    }
    for (const char byte : text) {
      if (!std::exchange(is_escaped_, false)) {
        is_escaped_ = is_in_string_ && byte == '\\';
        is_in_string_ = is_in_string_ != (byte == '"');
      }
    }
  }

  void read_end(generation_delta& parts) override {
    close_call(parts);
    read_cut(parts);
  }

  void read_cut(generation_delta& parts) override {
    release_as_text(parts);
    add_text(parts, content_.flush());
  }

private:
  /// Whether what was held is a call.
  bool close_call(generation_delta& parts) {
    const bool is_wanted = held_ && (calls_ == 0 || !rules_.is_one_call);
    auto call = is_wanted ? read_json_call(*held_, "arguments", calls_, rules_) : std::nullopt;
    if (call) {
      add_call(parts, std::move(*call));
      ++calls_;
      content_.trim_here();
      held_.reset();
    }
    release_as_text(parts);
    return call.has_value();
  }

  void release_as_text(generation_delta& parts) {
    if (const auto text = std::exchange(held_, std::nullopt)) {
      add_text(parts, content_.push(std::string(call_begin) + *text));
    }
    has_brace_ = is_in_string_ = is_escaped_ = false;
  }

  marker_pair call_;
  const reply_rules& rules_;
  trimmed_stream content_;
  std::optional<std::string> held_;  ///< What has followed an opening marker.
  bool has_brace_ = false;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
  std::int32_t calls_ = 0;
};

class hermes_format final : public call_format {
public:
  explicit hermes_format(marker_pair call) : call_(call) {}

  std::vector<marker_pair> brackets() const override { return {call_}; }
  std::vector<token_id> openers() const override { return {call_.begin}; }

  schema::rule write_calls(schema::rule_set& rules, std::span<const callable_tool> tools,
                           call_demand demand) const override {
    const auto call = token(call_.begin) + literal("\n") +
                      write_json_call(rules, tools, "arguments") + literal("\n") + token(call_.end);
    const auto calls = rules.add({call});
    if (!demand.is_one_call) {
      rules.allow(calls, call + literal("\n") + calls);
    }
    return demand.may_talk ? rules.add({schema::tokens_but(openers()) + rules.add({calls, {}})})
                           : calls;
  }

  schema::rule write_one_free_call(schema::rule_set& rules) const override {
    // No string of JSON has a line break, so a marker that one quotes cannot end the reply.
    const auto ending = rules.add({token(call_.end)});
    const auto call = token(call_.begin) + rules.add({schema::text_with("}}\n", ending, false)});
    return rules.add({schema::tokens_but(openers()) + rules.add({call, {}})});
  }

  std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const override {
    return std::make_unique<hermes_reply_parser>(call_, rules);
  }

private:
  marker_pair call_;
};

}  // namespace

std::unique_ptr<const call_format> make_hermes_format(marker_pair call) {
  return std::make_unique<hermes_format>(call);
}

}  // namespace troupe::tokenizer
