// Llama 3.1's tool calls: a reply that is all `{"name": NAME, "parameters": {...}}`, or several of
// these with semicolons between them.

#include "troupe/actors/tokenizer/chat/json_call.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/schema/text_rules.hpp"

namespace troupe::tokenizer {
namespace {

/// Splits at the semicolons outside JSON's strings, and leaves out blank parts.
std::vector<std::string_view> split_statements(std::string_view text) {
  std::vector<std::string_view> statements;
  bool in_string = false;
  for (std::size_t start = 0, at = 0; at <= text.size(); ++at) {
    if (at == text.size() || (text[at] == ';' && !in_string)) {
      if (const auto statement = trim_start(text.substr(start, at - start)); !statement.empty()) {
        statements.push_back(statement);
      }
      start = at + 1;
    } else if (text[at] == '"') {
      in_string = !in_string;
    } else if (text[at] == '\\' && at + 1 < text.size()) {
      ++at;
    }
  }
  return statements;
}

/// Nothing marks a call, so a reply that starts with a brace is held until it ends.
class llama_reply_parser final : public reply_parser {
public:
  /// The model may put `python_tag` before a call. `rules` outlive the parser.
  llama_reply_parser(token_id python_tag, const reply_rules& rules)
      : python_tag_(python_tag), rules_(rules) {}

  bool is_marker(token_id token) const override { return token == python_tag_; }
  void read_marker(token_id /*token*/, generation_delta& /*parts*/) override {}
  void read_text(std::string_view text, generation_delta& parts) override {
    held_ += text;
    if (const auto solid = trim_start(text); place_ == place::start && !solid.empty()) {
      place_ = solid.starts_with('{') ? place::object : place::content;
    }
    if (place_ == place::content) {
      read_cut(parts);
    }
  }

  void read_end(generation_delta& parts) override {
    const auto statements = split_statements(held_);
    std::vector<tool_call_delta> calls;
    for (const auto statement : statements) {
      if (auto call = read_json_call(statement, "parameters",
                                     static_cast<std::int32_t>(calls.size()), rules_)) {
        calls.push_back(std::move(*call));
      }
    }
    if (calls.empty() || calls.size() < statements.size()) {
      read_cut(parts);
      return;
    }
    calls.resize(rules_.is_one_call ? 1 : calls.size());
    for (auto& call : calls) {
      add_call(parts, std::move(call));
    }
    if (calls.size() < statements.size()) {
      add_text(parts, std::string_view(held_).substr(statements[1].data() - held_.data()));
    }
  }

  void read_cut(generation_delta& parts) override { add_text(parts, std::exchange(held_, {})); }

private:
  enum class place : std::uint8_t { start, object, content };

  token_id python_tag_;
  const reply_rules& rules_;
  place place_ = place::start;
  std::string held_;
};

class llama_format final : public call_format {
public:
  explicit llama_format(token_id python_tag) : python_tag_(python_tag) {}

  std::vector<marker_pair> brackets() const override { return {}; }

  std::vector<token_id> openers() const override { return {}; }

  schema::rule write_calls(schema::rule_set& rules, std::span<const callable_tool> tools,
                           call_demand demand) const override {
    const auto call = write_json_call(rules, tools, "parameters");
    const auto calls = rules.add({call});
    if (!demand.is_one_call) {
      rules.allow(calls, call + schema::literal("; ") + calls);
    }
    const auto reply = rules.add({calls, schema::token(python_tag_) + calls});
    if (demand.may_talk) {
      const auto any_text = rules.add({{}});
      schema::allow_characters(rules, any_text, schema::character_set::all(),
                               schema::spelling::plain, any_text);
      rules.allow(reply, schema::phrase(R"([ \t\r\n]{0,4} [^{ \t\r\n])") + any_text);
      rules.allow(reply, {});
    }
    return reply;
  }

  std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const override {
    return std::make_unique<llama_reply_parser>(python_tag_, rules);
  }

private:
  token_id python_tag_;
};

}  // namespace

std::unique_ptr<const call_format> make_llama_format(token_id python_tag) {
  return std::make_unique<llama_format>(python_tag);
}

}  // namespace troupe::tokenizer
