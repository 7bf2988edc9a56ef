#include "troupe/actors/tokenizer/chat/call_format.hpp"

#include "troupe/actors/tokenizer/schema/schema_rules.hpp"

namespace troupe::tokenizer {
namespace {

std::optional<marker_pair> find_pair(const vocabulary& words, std::string_view begin,
                                     std::string_view end) {
  const auto first = words.find_marker(begin);
  const auto second = words.find_marker(end);
  return first && second ? std::optional(marker_pair{*first, *second}) : std::nullopt;
}

std::unique_ptr<const call_format> find_call_format(std::string_view source,
                                                    const vocabulary& words) {
  const auto writes = [&](std::string_view part) { return source.find(part) != source.npos; };
  if (writes("<|tool_call_argument_begin|>")) {
    return make_kimi_format(words);
  }
  if (writes("<tool_call>")) {
    const auto call = find_pair(words, "<tool_call>", "</tool_call>");
    return !call                        ? nullptr
           : writes("<parameter=")      ? make_qwen_format(*call)
           : writes(R"("arguments": )") ? make_hermes_format(*call)
                                        : nullptr;
  }
  const auto python_tag = words.find_marker("<|python_tag|>");
  return python_tag && writes(R"({"name": ")") && writes(R"("parameters": )")
             ? make_llama_format(*python_tag)
             : nullptr;
}

/// For a grammar under which a reply is either calls, which start with a marker, or an answer.
/// Nothing inside the answer is then a call.
class answer_or_calls_parser final : public reply_parser {
public:
  explicit answer_or_calls_parser(std::unique_ptr<reply_parser> calls) : calls_(std::move(calls)) {}

  bool is_marker(token_id token) const override { return !is_answer_ && calls_->is_marker(token); }

  void read_marker(token_id token, generation_delta& parts) override {
    is_calls_ = true;
    calls_->read_marker(token, parts);
  }

  void read_text(std::string_view text, generation_delta& parts) override {
    is_answer_ = is_answer_ || (!is_calls_ && !text.empty());
    is_calls_ ? calls_->read_text(text, parts) : add_text(parts, text);
  }

  void read_end(generation_delta& parts) override { calls_->read_end(parts); }
  void read_cut(generation_delta& parts) override { calls_->read_cut(parts); }

private:
  std::unique_ptr<reply_parser> calls_;
  bool is_calls_ = false;
  bool is_answer_ = false;
};

}  // namespace

schema::rule call_format::write_arguments(schema::rule_set& /*rules*/,
                                          schema::schema_rules& parameters,
                                          const tool_signature& /*tool*/) const {
  return parameters.json_object();
}

schema::rule call_format::write_one_free_call(schema::rule_set& rules) const {
  schema::phrase ending;
  for (const auto& bracket : brackets()) {
    ending = ending + schema::token(bracket.end);
  }
  return rules.add({schema::tokens_but({brackets().at(0).end}) + rules.add({ending, {}})});
}

std::unique_ptr<reply_parser> reply_markup::make_parser(const reply_rules& rules) const {
  auto answer = rules.parse_tool_calls && calls ? calls->make_parser(rules) : nullptr;
  if (answer && rules.has_exact_answer && rules.has_exact_calls && !calls->openers().empty()) {
    answer = std::make_unique<answer_or_calls_parser>(std::move(answer));
  }
  if (rules.reasoning == reasoning_start::never || !think) {
    return answer;
  }
  return make_reasoning_parser(*think, rules, std::move(answer));
}

reply_markup find_markup(std::string_view template_source, const vocabulary& words,
                         bool assumes_reasoning) {
  reply_markup markup{find_call_format(template_source, words)};
  if (assumes_reasoning || template_source.find("think>") != std::string_view::npos) {
    markup.think = find_pair(words, think_begin, think_end).value_or(spelled_think_markers);
  }
  return markup;
}

}  // namespace troupe::tokenizer
