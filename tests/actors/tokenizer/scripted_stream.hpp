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
      for (const auto& part : parts_of(delta)) {
        add_part(sum, part);
      }
      sum.reasoning_tokens += delta.reasoning_tokens;
      sum.tokens.insert(sum.tokens.end(), delta.tokens.begin(), delta.tokens.end());
      sum.end = delta.end;
    }
    return sum;
  }

  /// The parts in order, as `[reasoning]`, text or `{id name arguments}`, then the stop string.
  std::string summary() const {
    const auto sum = whole();
    std::string text;
    std::int32_t calls = 0;
    for (const auto& [kind, content, call] : parts_of(sum)) {
      if (call != nullptr) {
        BOOST_TEST(call->index == calls++);
        text += "{" + call->id + " " + call->name + " " + call->arguments + "}";
      } else {
        text += kind == part_kind::text ? std::string(content) : "[" + std::string(content) + "]";
      }
    }
    return text + (sum.end.value().stop_string ? "|" + *sum.end->stop_string : "");
  }

  finish_reason reason() const { return whole().end.value().reason; }

  request_stream stream;
  stream_effects effects;
};

}  // namespace troupe::tokenizer::test
