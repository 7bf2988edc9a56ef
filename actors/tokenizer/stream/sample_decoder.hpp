// Turns one sample's tokens into text and tool calls.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/actors/tokenizer/stream/stop_filter.hpp"
#include "troupe/config/support/utf8.hpp"
#include "troupe/protocol/inner/sequence.hpp"

namespace troupe::tokenizer {

/// What the samples of a request have in common.
struct decoding_rules {
  decoding_rules(const generate_request& request, const encoded_prompt& prompt);

  stop_conditions stop;  ///< Without strings if the answer has a grammar, which they would break.
  cache_namespace owner;
  bool skip_special_tokens;
  reply_rules reply;
};

/// Bytes become characters, the reply parser takes out reasoning and tool calls, and stop strings
/// are sought in what is left: they never cut a call's arguments.
class sample_decoder {
public:
  /// Both outlive the decoder.
  sample_decoder(const model_tokenizer& model, const decoding_rules& rules);

  bool ended() const { return ended_; }

  /// Adds to `delta`, which may hold earlier output that is not yet sent. Not after the end.
  void read(const sequence_output& output, generation_delta& delta);

  /// Ends the sample with what was held back. A stop string in that comes before `end`.
  void finish(generation_end end, generation_delta& delta);

private:
  void read_token(token_id token, bool is_stop_token, generation_delta& delta);
  void read_text(std::string_view text, generation_delta& delta);
  /// Appends what the parser has found to `delta`, with its text passed through the stop filter.
  void add_parsed(const generation_delta& parsed, generation_delta& delta);

  const model_tokenizer& model_;
  const decoding_rules& rules_;
  utf8_assembler characters_;
  std::unique_ptr<reply_parser> parser_;  ///< Null for a plain reply.
  stop_filter stops_;
  cache_usage cache_;
  std::int32_t token_count_ = 0;
  chat_message written_;  ///< All of the reply so far, if it may have calls.
  bool ended_ = false;
};

}  // namespace troupe::tokenizer
