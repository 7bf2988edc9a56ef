// OpenAI's /v1/chat/completions.

#include <span>

#include "troupe/server/dialects/fields.hpp"
#include "troupe/server/dialects/openai/conversation.hpp"
#include "troupe/server/dialects/openai/openai.hpp"

namespace troupe::server {
namespace {

void write_logprob_fields(json::writer& out, const spelled_logprob& entry) {
  out.field("token", token_text(entry.token)).field("logprob", entry.logprob);
  out.key("bytes").begin_array();
  for (const char byte : entry.token.bytes) {
    out.value(static_cast<unsigned char>(byte));
  }
  out.end_array();
}

void write_logprobs(json::writer& out, const std::vector<spelled_score>& scores) {
  out.begin_object().key("content").begin_array();
  for (const auto& score : scores) {
    write_logprob_fields(out.begin_object(), score.actual);
    out.key("top_logprobs").begin_array();
    for (const auto& alternative : score.top) {
      write_logprob_fields(out.begin_object(), alternative);
      out.end_object();
    }
    out.end_array().end_object();
  }
  out.end_array().end_object();
}

void write_tool_calls(json::writer& out, std::span<const tool_call_delta> calls) {
  out.key("tool_calls").begin_array();
  for (const auto& call : calls) {
    out.begin_object().field("index", call.index);
    if (call.id.empty()) {
      out.key("function").begin_object();
    } else {
      out.field("id", call.id).field("type", "function");
      out.key("function").begin_object().field("name", call.name);
    }
    out.field("arguments", call.arguments).end_object().end_object();
  }
  out.end_array();
}

class chat_reply final : public openai_reply {
public:
  chat_reply(const json::value& request, const parse_context& context, generation_call& call)
      : openai_reply({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, request, context,
                     call),
        logprobs_(call.prompts.front().logprobs.output),
        shows_reasoning_(request["include_reasoning"].boolean_or(true)) {}

private:
  // The role goes out with the first token: benchmarks time the first chunk that has a choice.
  void write_delta(std::size_t choice, const generation_delta& delta, event_list& out) override {
    const bool first = !progress(choice).begun;
    if (first) {
      auto chunk = begin_chunk(choice);
      chunk.key("delta").raw(R"({"role":"assistant","content":""})");
      out.push_back(end_chunk(chunk, std::nullopt));
    }
    // The fields of one chunk have no order, so each part gets a chunk of its own.
    auto parts = parts_of(delta);
    std::erase_if(
        parts, [&](auto& part) { return part.kind == part_kind::reasoning && !shows_reasoning_; });
    for (std::size_t index = 0; index + 1 < parts.size(); ++index) {
      auto chunk = begin_part(choice, parts[index]);
      end_message(chunk, {});
      out.push_back(end_chunk(chunk, std::nullopt));
    }
    if (!parts.empty() || !delta.scores.empty() ||
        (returns_token_ids() && (first || !delta.tokens.empty()))) {
      auto chunk = begin_part(choice, parts.empty() ? part_view() : parts.back());
      end_message(chunk, delta.scores);
      write_token_ids(chunk, choice, delta);
      out.push_back(end_chunk(chunk, std::nullopt));
    }
    if (delta.end) {
      auto chunk = begin_chunk(choice);
      out.push_back(end_chunk(chunk.key("delta").raw("{}"), delta.end));
    }
  }

  void write_choice(json::writer& out, std::size_t /*choice*/,
                    const generation_delta& output) override {
    out.key("message").begin_object().field("role", "assistant");
    if (output.tool_calls.empty()) {
      out.field("content", output.text);
    } else {
      out.key("content").string_or_null(output.text);
    }
    if (!output.reasoning.empty() && shows_reasoning_) {
      out.field("reasoning_content", output.reasoning);
    }
    if (!output.tool_calls.empty()) {
      write_tool_calls(out, output.tool_calls);
    }
    end_message(out, output.scores);
  }

  /// Opens a chunk, and in it a message that holds `part`.
  json::writer begin_part(std::size_t choice, const part_view& part) const {
    auto chunk = begin_chunk(choice);
    chunk.key("delta").begin_object();
    if (part.call != nullptr) {
      write_tool_calls(chunk, {part.call, 1});
    } else if (!part.text.empty()) {
      chunk.field(part.kind == part_kind::text ? "content" : "reasoning_content", part.text);
    }
    return chunk;
  }

  /// Closes a message, and adds the log-probabilities after it.
  void end_message(json::writer& out, const std::vector<spelled_score>& scores) const {
    out.end_object().key("logprobs");
    if (logprobs_) {
      write_logprobs(out, scores);
    } else {
      out.null();
    }
  }

  bool logprobs_;
  bool shows_reasoning_;
};

logprob_options read_logprobs(const json::value& request) {
  const logprob_options options{.output = request["logprobs"].boolean_or(false),
                                .top = request["top_logprobs"].integer_or(0)};
  if (options.top != 0 && !options.output) {
    request["top_logprobs"].refuse("needs logprobs to be true");
  }
  return options;
}

}  // namespace

generation_call parse_chat_completion(std::string_view body, const parse_context& context) {
  const json::document document(body, context.options.requests.max_json_depth);
  const auto& request = document.root();
  refuse_unsupported(request, {"return_meta_info", "audio", "web_search_options", "echo"});
  for (const auto& kind : request["modalities"].items(context.options.requests.max_list_items)) {
    if (kind.string() != "text") {
      kind.refuse("is not supported: Troupe only generates text");
    }
  }

  generation_call call;
  auto& asked = call.prompts.emplace_back(
      read_openai_sampling(request, chat_sampling_defaults(context), context, call));
  if (const auto ids = request["input_ids"]) {
    refuse_unsupported(request, {"tools"});
    if (const auto choice = request["tool_choice"];
        choice.is(json::kind::object) || choice.string_or("auto") == "required") {
      choice.refuse("cannot demand a call together with input_ids");
    }
    asked.prompt = token_prompt{ids.token_ids()};
    call.field_names["prompt"] = "input_ids";
  } else {
    asked.prompt = read_chat_prompt(request, context);
    call.field_names["prompt"] = "messages";
  }
  for (const auto* key : {"max_tokens", "max_completion_tokens"}) {
    if (const auto limit = request[key]) {
      asked.stop.max_tokens = limit.integer();
      call.field_names["max_tokens"] = key;
    }
  }
  asked.logprobs = read_logprobs(request);
  call.reply = std::make_unique<chat_reply>(request, context, call);
  return call;
}

}  // namespace troupe::server
