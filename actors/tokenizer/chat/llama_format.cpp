// Llama 3.1's tool call, a reply that is all `{"name": NAME, "parameters": {...}}`.

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/call_format.hpp"
#include "troupe/actors/tokenizer/chat/call_ids.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"

namespace troupe::tokenizer {
namespace {

/// Nothing marks a call, so a reply that starts with a brace is held until it ends.
class llama_reply_parser final : public reply_parser {
public:
  /// The model may put `python_tag` before a call.
  llama_reply_parser(token_id python_tag, std::int32_t call_number)
      : python_tag_(python_tag), call_number_(call_number) {}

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
    const auto call =
        place_ == place::object ? jinja::from_json(held_, jinja::template_origin) : std::nullopt;
    const auto name = call ? call->find("name") : jinja::value();
    const auto parameters = call ? call->find("parameters") : jinja::value();
    if (!name.is(jinja::kind::text) || !name.is_true() || !parameters.is(jinja::kind::dict)) {
      read_cut(parts);
      return;
    }
    add_call(parts, {.id = format_call_id(name.as_bytes(), call_number_),
                     .name = std::string(name.as_bytes()),
                     .arguments = std::string(jinja::to_json(parameters).bytes())});
  }

  void read_cut(generation_delta& parts) override { add_text(parts, std::exchange(held_, {})); }

private:
  enum class place : std::uint8_t { start, object, content };

  token_id python_tag_;
  std::int32_t call_number_;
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
    return std::make_unique<llama_reply_parser>(python_tag_, rules.first_call_number);
  }

private:
  token_id python_tag_;
};

}  // namespace

std::unique_ptr<const call_format> make_llama_format(token_id python_tag) {
  return std::make_unique<llama_format>(python_tag);
}

}  // namespace troupe::tokenizer
