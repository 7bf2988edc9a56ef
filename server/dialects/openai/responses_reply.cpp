// A response of /v1/responses: its items, and the events that announce them.

#include <charconv>
#include <utility>

#include <fmt/core.h>

#include "troupe/config/support/json_syntax.hpp"
#include "troupe/server/dialects/openai/responses.hpp"

namespace troupe::server {
namespace {

struct item_kind {
  std::string_view type;
  std::string_view id_prefix;
  std::string_view content;  ///< Names the type of its one part, and its `.delta` and `.done`.
};

constexpr item_kind reasoning_item{"reasoning", "rs_", "reasoning_text"};
constexpr item_kind message_item{"message", "msg_", "output_text"};
constexpr item_kind call_item{"function_call", "fc_", "function_call_arguments"};
constexpr item_kind custom_item{"custom_tool_call", "ctc_", "custom_tool_call_input"};
constexpr item_kind search_item{"tool_search_call", "tsc_", ""};

constexpr std::string_view response_prefix = "resp_";

struct output_item {
  const item_kind* kind = nullptr;
  std::string id;
  std::string text;  ///< Of a call, its arguments.
  std::string call_id;
  std::string name;                     ///< As the model wrote it.
  const response_tool* tool = nullptr;  ///< Null unless it calls one that was offered.
  std::string_view status = "in_progress";

  bool is_call() const { return !call_id.empty(); }
  std::string_view tool_name() const { return tool != nullptr ? tool->name : name; }
};

/// An event has no line breaks, and in JSON they are only layout.
std::string on_one_line(std::string json) {
  std::erase_if(json, [](char byte) { return byte == '\n' || byte == '\r'; });
  return json;
}

void write_part(json::writer& out, const output_item& item) {
  out.begin_object().field("type", item.kind->content).field("text", item.text);
  if (item.kind == &message_item) {
    out.key("annotations").raw("[]").key("logprobs").raw("[]");
  }
  out.end_object();
}

void write_call(json::writer& out, const output_item& item) {
  out.field("call_id", item.call_id);
  if (item.kind == &search_item) {
    out.field("execution", "client")
        .key("arguments")
        .raw(json::is_object(item.text) ? on_one_line(item.text) : "{}");
    return;
  }
  out.field("name", item.tool_name());
  if (item.tool != nullptr && !item.tool->name_space.empty()) {
    out.field("namespace", item.tool->name_space);
  }
  item.kind == &custom_item ? out.field("input", input_of_arguments(item.text))
                            : out.field("arguments", item.text);
}

void write_item(json::writer& out, const output_item& item) {
  out.begin_object().field("id", item.id).field("type", item.kind->type);
  out.field("status", item.status);
  if (item.is_call()) {
    write_call(out, item);
  } else {
    (item.kind == &message_item ? out.field("role", "assistant") : out.key("summary").raw("[]"));
    out.key("content").begin_array();
    if (item.status != "in_progress" || !item.text.empty()) {
      write_part(out, item);
    }
    out.end_array();
  }
  out.end_object();
}

class response_reply final : public reply {
public:
  response_reply(response_description description, std::shared_ptr<response_result> result)
      : description_(std::move(description)), result_(std::move(result)) {}

  event_list fail(const api_error& cause) override {
    failure_ = cause;
    emit_response("response.failed", "failed");
    return std::exchange(events_, {});
  }

  std::size_t repeated_bytes() const override { return description_.settings.size(); }

private:
  void write_delta(std::size_t choice, const generation_delta& delta, event_list& out) override {
    if (!progress(choice).begun) {
      emit_response("response.created", "in_progress");
      emit_response("response.in_progress", "in_progress");
    }
    absorb(delta);
    out = std::exchange(events_, {});
  }

  void write_stream_end(event_list& /*out*/) override {}

  std::string write_whole(const choice_deltas& finished) override {
    absorb(finished.at(0));
    events_.clear();
    return result_->object;
  }

  void absorb(const generation_delta& delta) {
    for (const auto& [kind, text, call] : parts_of(delta)) {
      if (call != nullptr && !call->id.empty()) {
        open_call(*call);
      }
      append(call != nullptr           ? *items_.back().kind
             : kind == part_kind::text ? message_item
                                       : reasoning_item,
             text);
    }
    tokens_.insert(tokens_.end(), delta.tokens.begin(), delta.tokens.end());
    if (delta.end) {
      finish(*delta.end);
    }
  }

  void append(const item_kind& kind, std::string_view text) {
    if (text.empty()) {
      return;
    }
    if (items_.empty() || items_.back().kind != &kind) {
      open_item({.kind = &kind});
    }
    items_.back().text += text;
    if (&kind != &custom_item && &kind != &search_item) {  // Those are known only at their end.
      emit(begin_content_event(".delta").field("delta", text));
    }
  }

  void open_call(const tool_call_delta& call) {
    const auto* tool = find_called(*description_.tools, call.name);
    const auto kind = tool != nullptr ? tool->kind : tool_kind::function;
    open_item({.kind = kind == tool_kind::custom   ? &custom_item
                       : kind == tool_kind::search ? &search_item
                                                   : &call_item,
               .call_id = call.id,
               .name = call.name,
               .tool = tool});
  }

  void open_item(output_item item) {
    close_item("completed");
    item.id = fmt::format("{}{}_{}", item.kind->id_prefix,
                          description_.id.substr(response_prefix.size()), items_.size());
    items_.push_back(std::move(item));
    emit_item("response.output_item.added");
    emit_part("response.content_part.added");
  }

  void close_item(std::string_view status) {
    if (items_.empty()) {
      return;
    }
    auto& item = items_.back();
    item.status = status;
    if (item.kind == &custom_item) {
      const auto input = input_of_arguments(item.text);
      emit(begin_content_event(".delta").field("delta", input));
      emit(begin_content_event(".done").field("input", input));
    } else if (item.kind == &call_item) {
      emit(begin_content_event(".done")
               .field("name", item.tool_name())
               .field("arguments", item.text));
    } else if (item.kind != &search_item) {
      emit(begin_content_event(".done").field("text", item.text));
    }
    emit_part("response.content_part.done");
    emit_item("response.output_item.done");
  }

  void finish(const generation_end& end) {
    const bool cancelled = end.reason == finish_reason::cancelled;
    if (cancelled || (end.reason == finish_reason::length && description_.generates)) {
      incomplete_reason_ = cancelled ? "cancelled" : "max_output_tokens";
    }
    const std::string_view outcome = incomplete_reason_.empty() ? "completed" : "incomplete";
    if (items_.empty() && description_.generates && !cancelled) {
      open_item({.kind = &message_item});
    }
    close_item(outcome);
    if (!items_.empty()) {
      result_->answer = as_message(end);
    }
    result_->object = response_object(cancelled ? "cancelled" : outcome);
    emit(begin_event("response." + std::string(outcome)).key("response").raw(result_->object));
  }

  chat_message as_message(const generation_end& end) {
    chat_message answer{.role = "assistant"};
    for (const auto& item : items_) {
      auto& part = result_->items.emplace_back(chat_message{.role = "assistant"});
      if (item.is_call()) {
        answer.tool_calls.push_back(
            part.tool_calls.emplace_back(tool_call{item.call_id, item.name, item.text}));
      } else {
        (item.kind == &message_item ? answer.content : answer.reasoning) += item.text;
        (item.kind == &message_item ? part.content : part.reasoning) = item.text;
      }
    }
    // After a stop string the tokens say more than the client has seen, so the text is replayed.
    if (!end.stop_string) {
      answer.generated_tokens = std::move(tokens_);
      if (end.stop_token && !answer.generated_tokens.empty()) {
        answer.generated_tokens.pop_back();
      }
    }
    return answer;
  }

  std::string response_object(std::string_view status) const {
    json::writer out;
    out.begin_object().field("id", description_.id).field("object", "response");
    out.field("created_at", created_).field("status", status).key("error");
    if (failure_) {
      write_error(out, *failure_);
    } else {
      out.null();
    }
    if (incomplete_reason_.empty()) {
      out.key("incomplete_details").null();
    } else {
      out.key("incomplete_details").begin_object().field("reason", incomplete_reason_).end_object();
    }
    out.raw(description_.settings).key("output").begin_array();
    for (const auto& item : items_) {
      write_item(out, item);
    }
    out.end_array().key("usage");
    if (status == "in_progress") {
      out.null();
    } else {
      write_usage(out);
    }
    return out.end_object().take();
  }

  void write_usage(json::writer& out) const {
    out.begin_object().field("input_tokens", usage().prompt);
    out.key("input_tokens_details").begin_object().field("cached_tokens", usage().cached);
    out.end_object().field("output_tokens", usage().completion);
    out.key("output_tokens_details").begin_object();
    out.field("reasoning_tokens", usage().reasoning).end_object();
    out.field("total_tokens", usage().prompt + usage().completion).end_object();
  }

  /// Opens an event, which `emit` closes.
  json::writer& begin_event(std::string type) {
    draft_.begin_object().field("type", type).field("sequence_number", sequence_++);
    draft_type_ = std::move(type);
    return description_.stream_id.empty() ? draft_
                                          : draft_.field("stream_id", description_.stream_id);
  }

  json::writer& begin_item_event(std::string type) {
    auto& out = begin_event(std::move(type));
    out.field("item_id", items_.back().id).field("output_index", items_.size() - 1);
    return items_.back().is_call() ? out : out.field("content_index", 0);
  }

  json::writer& begin_content_event(std::string_view stage) {
    const auto* kind = items_.back().kind;
    auto& out = begin_item_event(std::string("response.").append(kind->content).append(stage));
    return kind == &message_item ? out.key("logprobs").raw("[]") : out;
  }

  void emit(json::writer& draft) {
    events_.push_back({draft.end_object().take(), std::exchange(draft_type_, {})});
  }

  void emit_response(std::string type, std::string_view status) {
    emit(begin_event(std::move(type)).key("response").raw(response_object(status)));
  }

  void emit_item(std::string type) {
    auto& out = begin_event(std::move(type)).field("output_index", items_.size() - 1);
    write_item(out.key("item"), items_.back());
    emit(out);
  }

  void emit_part(std::string type) {
    if (!items_.back().is_call()) {
      auto& out = begin_item_event(std::move(type));
      write_part(out.key("part"), items_.back());
      emit(out);
    }
  }

  response_description description_;
  std::shared_ptr<response_result> result_;
  std::int64_t created_ = unix_time();
  std::vector<output_item> items_;  ///< Only the last is open.
  std::vector<token_id> tokens_;
  std::string_view incomplete_reason_;
  std::optional<api_error> failure_;

  std::int64_t sequence_ = 0;
  json::writer draft_;
  std::string draft_type_;
  event_list events_;
};

}  // namespace

item_place place_of(std::string_view item_id) {
  const auto rest = item_id.substr(item_id.find('_') + 1);
  const auto middle = rest.substr(0, rest.find('_'));
  item_place place{fmt::format("{}{}", response_prefix, middle), std::string_view::npos};
  std::from_chars(rest.data() + std::min(middle.size() + 1, rest.size()), rest.data() + rest.size(),
                  place.index);
  return place;
}

std::unique_ptr<reply> make_response_reply(response_description description,
                                           std::shared_ptr<response_result> result) {
  return std::make_unique<response_reply>(std::move(description), std::move(result));
}

}  // namespace troupe::server
