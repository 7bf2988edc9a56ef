// How a model's conversations are written, by its template, and how its replies are read.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/tokenizer/chat/history_fitting.hpp"
#include "troupe/actors/tokenizer/chat/template_variables.hpp"
#include "troupe/actors/tokenizer/jinja/compiled_template.hpp"
#include "troupe/actors/tokenizer/text/text_encoder.hpp"

namespace troupe::tokenizer {

struct tool_declarations;

struct rendered_chat {
  std::vector<std::int32_t> boundaries;
  reply_rules reply;
};

/// It may be used from several threads.
class chat_format {
public:
  /// `encoder` outlives this. Throws `failure`, with the line, if `source` is malformed or uses a
  /// construct that is not supported; also if it leaves out what a user says.
  chat_format(std::string_view source, const text_encoder& encoder,
              std::map<std::string, std::string> named_tokens);

  /// Whether the template offers tools, but writes calls in a format that no parser here reads.
  bool has_unknown_call_format() const {
    return template_.mentions("tools") && !conventions_.calls;
  }

  /// Writes the prompt. Throws `failure` for a conversation that the template cannot express.
  rendered_chat render(const chat_prompt& chat, token_buffer& output) const;

  /// Null if the reply is plain text. `rules` outlive the parser.
  std::unique_ptr<reply_parser> make_parser(const reply_rules& rules) const;

private:
  jinja::traced_text render_trial(std::vector<chat_message> messages) const;
  void check_writes_messages() const;
  bool writes_all_instructions() const;
  bool writes_all_calls() const;
  rendered_chat write_prompt(const chat_prompt& chat, token_buffer& output) const;
  tool_declarations offered_tools(const chat_prompt& chat, jinja::json_reader& json) const;
  std::vector<std::size_t> find_boundaries(const chat_prompt& chat, bool offers_tools,
                                           const template_variables& variables,
                                           std::string_view rendered) const;
  std::size_t end_of_messages(std::size_t count, const template_variables& variables,
                              std::string_view rendered) const;
  bool ends_in_reasoning(const jinja::traced_text& rendered) const;
  void add_tool_rules(const chat_prompt& chat, bool is_reasoning, reply_rules& rules) const;

  jinja::compiled_template template_;
  const text_encoder& encoder_;
  template_conventions conventions_;
  history_limits limits_;
};

}  // namespace troupe::tokenizer
