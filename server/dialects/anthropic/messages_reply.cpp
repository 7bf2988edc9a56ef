// A reply of /v1/messages: its blocks, the events that announce them, and its errors.

#include <utility>

#include "troupe/config/support/json_syntax.hpp"
#include "troupe/server/dialects/anthropic/messages.hpp"

namespace troupe::server {
namespace {

/// Clients require one, and send it back. Troupe has nothing to verify.
constexpr std::string_view thinking_signature = "unsigned";

/// `text` is a call's input, as JSON.
void write_block(json::writer& out, const part_view& part, std::string_view text,
                 std::string_view signature) {
  out.begin_object();
  if (part.call != nullptr) {
    out.field("type", "tool_use").field("id", part.call->id).field("name", part.call->name);
    out.key("input").raw(text.empty() ? "{}" : text);
  } else if (part.kind == part_kind::reasoning) {
    out.field("type", "thinking").field("thinking", text).field("signature", signature);
  } else {
    out.field("type", "text").field("text", text);
  }
  out.end_object();
}

std::string_view error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

class message_reply final : public reply {
public:
  explicit message_reply(message_description description) : description_(std::move(description)) {}

  event_list fail(const api_error& cause) override {
    return {{anthropic_error_body(cause), "error"}};
  }

private:
  void write_delta(std::size_t choice, const generation_delta& delta, event_list& out) override {
    const auto emit = [&](const char* type, auto write_fields) {
      json::writer event;
      write_fields(event.begin_object().field("type", type));
      out.push_back({event.end_object().take(), type});
    };
    const auto emit_delta = [&](std::string_view type, std::string_view key,
                                std::string_view text) {
      emit("content_block_delta", [&](json::writer& event) {
        event.field("index", blocks_ - 1).key("delta").begin_object();
        event.field("type", type).field(key, text).end_object();
      });
    };
    const auto close_block = [&] {
      if (open_ == part_kind::reasoning) {
        emit_delta("signature_delta", "signature", thinking_signature);
      }
      if (std::exchange(open_, std::nullopt)) {
        emit("content_block_stop", [&](json::writer& event) { event.field("index", blocks_ - 1); });
      }
    };

    if (!progress(choice).begun) {
      emit("message_start", [&](json::writer& event) { write_message(event.key("message"), {}); });
    }
    for (const auto& part : parts_of(delta)) {
      if (open_ != part.kind || (part.call != nullptr && !part.call->id.empty())) {
        close_block();
        open_ = part.kind;
        emit("content_block_start", [&](json::writer& event) {
          write_block(event.field("index", blocks_++).key("content_block"), part, "", "");
        });
      }
      if (part.call != nullptr) {
        emit_delta("input_json_delta", "partial_json", part.text);
      } else if (part.kind == part_kind::reasoning) {
        emit_delta("thinking_delta", "thinking", part.text);
      } else {
        emit_delta("text_delta", "text", part.text);
      }
    }
    if (delta.end) {
      close_block();
      emit("message_delta", [&](json::writer& event) {
        write_stop(event.key("delta").begin_object(), delta.end);
        write_usage(event.end_object());
      });
      emit("message_stop", [](json::writer& /*event*/) {});
    }
  }

  void write_stream_end(event_list& /*out*/) override {}

  std::string write_whole(const choice_deltas& finished) override {
    json::writer out;
    write_message(out, finished.at(0));
    return out.take();
  }

  void write_message(json::writer& out, const generation_delta& output) const {
    out.begin_object().field("id", description_.id).field("type", "message");
    out.field("role", "assistant").field("model", description_.model).key("content").begin_array();
    for (auto part : parts_of(output)) {
      // An input must be an object. One that was cut short is empty, and a malformed one is text.
      if (part.call != nullptr && !json::is_object(part.text)) {
        part = output.end->reason == finish_reason::stop
                   ? part_view{.kind = part_kind::text, .text = part.text}
                   : part_view{.kind = part.kind, .call = part.call};
      }
      write_block(out, part, part.text, thinking_signature);
    }
    write_stop(out.end_array(), output.end);
    write_usage(out);
    out.end_object();
  }

  void write_stop(json::writer& out, const std::optional<generation_end>& end) const {
    out.key("stop_reason").string_or_null(end ? stop_reason(*end) : "");
    out.field("stop_sequence",
              end && end->reason == finish_reason::stop ? end->stop_string : std::nullopt);
  }

  std::string_view stop_reason(const generation_end& end) const {
    switch (end.reason) {
      case finish_reason::stop:
        return end.stop_string ? "stop_sequence" : "end_turn";
      case finish_reason::tool_calls:
        return "tool_use";
      case finish_reason::length:
        return usage().completion == description_.max_tokens ? "max_tokens"
                                                             : "model_context_window_exceeded";
      default:
        return "max_tokens";  // It was aborted, for which Anthropic has no reason. It is not whole.
    }
  }

  /// The three counts of input add up to the prompt. Clients decide by that sum when to compact.
  void write_usage(json::writer& out) const {
    out.key("usage").begin_object().field("input_tokens", usage().prompt - usage().cached);
    out.field("cache_creation_input_tokens", 0).field("cache_read_input_tokens", usage().cached);
    out.field("output_tokens", usage().completion).end_object();
  }

  message_description description_;
  std::optional<part_kind> open_;  ///< Of the block that is being streamed.
  std::int32_t blocks_ = 0;
};

}  // namespace

std::unique_ptr<reply> make_message_reply(message_description description) {
  return std::make_unique<message_reply>(std::move(description));
}

std::string anthropic_error_body(const api_error& cause) {
  json::writer out;
  out.begin_object().field("type", "error").key("error").begin_object();
  out.field("type", error_type(cause.status)).field("message", cause.message);
  return out.end_object().end_object().take();
}

}  // namespace troupe::server
