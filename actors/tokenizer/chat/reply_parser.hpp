#pragma once

#include <optional>
#include <string_view>

#include "troupe/protocol/inner/reply_parts.hpp"

namespace troupe::tokenizer {

/// How a call starts: a marker and then, after any white space, `sequel`.
struct call_opening {
  std::string_view marker;
  std::string_view sequel;
};

/// Splits one reply into its reasoning, its content and its tool calls, as it arrives. Each method
/// appends what it finds to `parts`, in order. How the text was cut makes no difference to the sum.
class reply_parser {
public:
  virtual ~reply_parser() = default;

  /// Whether a token, if it came next, would give the reply its structure, and so goes to
  /// `read_marker`.
  virtual bool is_marker(token_id token) const = 0;
  /// Set if the token may start a call.
  virtual std::optional<call_opening> opening_of(token_id token) const {
    return is_marker(token) ? std::optional(call_opening()) : std::nullopt;
  }
  virtual bool is_reasoning() const { return false; }
  virtual bool is_in_arguments() const { return false; }

  virtual void read_marker(token_id token, generation_delta& parts) = 0;
  virtual void read_text(std::string_view text, generation_delta& parts) = 0;

  /// The model ended the reply of its own accord: hands out what was held back.
  virtual void read_end(generation_delta& parts) = 0;
  /// The reply was cut short: hands out held text, but completes no call.
  virtual void read_cut(generation_delta& /*parts*/) {}
};

}  // namespace troupe::tokenizer
