// Llama 3.1's tool calls: a reply that is all `{"name": NAME, "parameters": {...}}`, or several of
// these with semicolons between them.

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/call_format.hpp"
#include "troupe/actors/tokenizer/chat/call_ids.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"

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
    std::vector<tool_call_delta> calls;
    for (const auto statement : split_statements(held_)) {
      auto call = read_call(statement, static_cast<std::int32_t>(calls.size()));
      if (!call) {
        read_cut(parts);
        return;
      }
      calls.push_back(std::move(*call));
    }
    if (calls.empty()) {
      read_cut(parts);
    }
    for (auto& call : calls) {
      if (call.index == 0 || !rules_.is_one_call) {
        add_call(parts, std::move(call));
      }
    }
  }

  void read_cut(generation_delta& parts) override { add_text(parts, std::exchange(held_, {})); }

private:
  enum class place : std::uint8_t { start, object, content };

  std::optional<tool_call_delta> read_call(std::string_view json, std::int32_t index) const {
    const auto call = jinja::from_json(json, jinja::template_origin);
    const auto name = call && call->is(jinja::kind::dict) ? call->find("name") : jinja::value();
    if (!name.is(jinja::kind::text) || !name.is_true()) {
      return std::nullopt;
    }
    auto parameters = call->find("parameters");
    if (!parameters.is_defined() &&
        std::ranges::count(rules_.tools, name.as_bytes(), &tool_signature::name) > 0) {
      parameters = call->find("arguments");  // OpenAI's word, which the model knows too.
    }
    if (!parameters.is(jinja::kind::dict)) {
      return std::nullopt;
    }
    return tool_call_delta{index, format_call_id(name.as_bytes(), rules_.first_call_number + index),
                           std::string(name.as_bytes()),
                           std::string(jinja::to_json(parameters).bytes())};
  }

  token_id python_tag_;
  const reply_rules& rules_;
  place place_ = place::start;
  std::string held_;
};

class llama_format final : public call_format {
public:
  explicit llama_format(token_id python_tag) : python_tag_(python_tag) {}

  std::vector<marker_pair> brackets() const override { return {}; }

  jinja::traced_text opening(std::string_view name, std::int32_t /*number*/) const override {
    const auto rest = name.empty() ? "" : fmt::format(R"({}", "parameters":)", name);
    return jinja::traced_text(R"({"name": ")" + rest, client_origin);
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
