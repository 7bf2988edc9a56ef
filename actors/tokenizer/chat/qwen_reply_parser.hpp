// Reads Qwen3.5's tool calls from a reply as it streams, and makes JSON of their arguments.
//
//   <tool_call>
//   <function=NAME>
//   <parameter=KEY>
//   VALUE
//   </parameter>
//   </function>
//   </tool_call>
#pragma once

#include <cstdint>
#include <string>

#include "troupe/actors/tokenizer/chat/call_format.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"

namespace troupe::tokenizer {

/// Only the outermost tags are tokens. A value has no quotes, so the tool's schema tells a string
/// from a number. One that can only be a string streams; any other is held until it ends. Nor is a
/// value escaped, so a closing tag ends it only if the format's next tag or the call's end follows.
/// Missing closing tags are forgiven, and text that belongs to no value is content.
class qwen_reply_parser final : public reply_parser {
public:
  /// `rules` outlive the parser.
  qwen_reply_parser(marker_pair call, const reply_rules& rules) : call_(call), rules_(rules) {}

  bool is_marker(token_id token) const override;
  std::optional<call_opening> opening_of(token_id token) const override;
  void read_marker(token_id token, generation_delta& parts) override;
  void read_text(std::string_view text, generation_delta& parts) override;
  void read_end(generation_delta& parts) override;
  void read_cut(generation_delta& parts) override;

private:
  enum class place : std::uint8_t { content, header, between_values, value };

  /// Takes text up to and including a ">", or without one.
  void read_piece(std::string_view piece, generation_delta& parts);
  void read_header(generation_delta& parts);
  void read_tag(generation_delta& parts);
  void read_value(generation_delta& parts);
  void open_value(std::string_view key, generation_delta& parts);
  void add_to_value(std::string_view text, generation_delta& parts);
  void close_value(generation_delta& parts);
  void close_call(generation_delta& parts);
  void add_arguments(std::string_view json, generation_delta& parts) const;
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

}  // namespace troupe::tokenizer
