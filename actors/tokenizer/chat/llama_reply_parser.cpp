#include "troupe/actors/tokenizer/chat/llama_reply_parser.hpp"

#include "troupe/actors/tokenizer/chat/call_ids.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"

namespace troupe::tokenizer {

void llama_reply_parser::read_text(std::string_view text, generation_delta& parts) {
  held_ += text;
  if (const auto solid = trim_start(text); place_ == place::start && !solid.empty()) {
    place_ = solid.starts_with('{') ? place::object : place::content;
  }
  if (place_ == place::content) {
    read_cut(parts);
  }
}

void llama_reply_parser::read_end(generation_delta& parts) {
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

void llama_reply_parser::read_cut(generation_delta& parts) {
  add_text(parts, std::exchange(held_, {}));
}

}  // namespace troupe::tokenizer
