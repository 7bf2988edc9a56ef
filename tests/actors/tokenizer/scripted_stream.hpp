#pragma once

#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/stream/request_stream.hpp"

namespace troupe::tokenizer::test {

inline constexpr std::int32_t max_unread = 1000;

/// A stream whose model says what the test tells it to.
struct scripted_stream {
  explicit scripted_stream(const generate_request& request, const reply_rules& reply = {},
                           const model_tokenizer& model = demo())
      : stream(request_id(1), sequence_id(1), request, {.tokens = {1, 2, 3}, .reply = reply}, model,
               max_unread) {}

  void say(const tokens& script, std::uint64_t sample = 0) {
    for (const auto token : script) {
      stream.read({.id = sequence_id(1 + sample), .tokens = {token}}, effects);
    }
  }

  void end(finish_reason reason, std::optional<token_id> stop_token = {},
           std::uint64_t sample = 0) {
    stream.read({.id = sequence_id(1 + sample),
                 .tokens = stop_token ? tokens{*stop_token} : tokens{},
                 .end = generation_end{reason, stop_token}},
                effects);
  }

  /// The deltas as a client puts them together.
  generation_delta whole() const {
    generation_delta sum;
    for (const auto& delta : effects.deltas) {
      BOOST_TEST((is_valid_utf8(delta.text) && !sum.end));
      sum.text += delta.text;
      sum.reasoning += delta.reasoning;
      sum.reasoning_tokens += delta.reasoning_tokens;
      sum.tokens.insert(sum.tokens.end(), delta.tokens.begin(), delta.tokens.end());
      sum.end = delta.end;
      for (const auto& part : delta.tool_calls) {
        if (part.id.empty()) {
          sum.tool_calls.at(part.index).arguments += part.arguments;
        } else {
          BOOST_TEST(part.index == std::ssize(sum.tool_calls));
          sum.tool_calls.push_back(part);
        }
      }
    }
    return sum;
  }

  /// Any `[reasoning]`, the text, then `{id name arguments}` for each call, then the stop string.
  std::string summary() const {
    const auto sum = whole();
    auto text = (sum.reasoning.empty() ? "" : "[" + sum.reasoning + "]") + sum.text;
    for (const auto& made : sum.tool_calls) {
      text += "{" + made.id + " " + made.name + " " + made.arguments + "}";
    }
    return text + (sum.end.value().stop_string ? "|" + *sum.end->stop_string : "");
  }

  finish_reason reason() const { return whole().end.value().reason; }

  request_stream stream;
  stream_effects effects;
};

}  // namespace troupe::tokenizer::test
