#include "troupe/server/dialects/openai/responses.hpp"

#include <fmt/core.h>

#include "troupe/server/dialects/fields.hpp"
#include "troupe/server/dialects/openai/conversation.hpp"
#include "troupe/server/dialects/openai/openai.hpp"

namespace troupe::server {
namespace {

/// Of the request's fields that every response object repeats.
constexpr std::size_t max_repeated_bytes = std::size_t{8} << 20;

/// Reasoning, text and calls are items of their own here, and one message in a chat.
void add_input_item(const json::value& item, const parse_context& context,
                    std::vector<chat_message>& messages) {
  item.expect(json::kind::object);
  const auto open_answer = [&](bool may_have_text) -> chat_message& {
    if (messages.empty() || messages.back().role != "assistant" ||
        (!may_have_text && !messages.back().content.empty())) {
      messages.push_back({.role = "assistant"});
    }
    return messages.back();
  };
  const auto type = item["type"].string_or("message");
  if (type == "message") {
    const auto role = read_role(item["role"]);
    auto& message =
        role == "assistant" ? open_answer(false) : messages.emplace_back(chat_message{role});
    message.content = read_content(item["content"], context);
  } else if (type == "function_call") {
    open_answer(true).tool_calls.push_back({.id = std::string(item["call_id"].string_or("")),
                                            .name = std::string(item["name"].string()),
                                            .arguments = read_arguments(item["arguments"])});
  } else if (type == "function_call_output") {
    messages.push_back({.role = "tool",
                        .content = read_content(item["output"], context),
                        .tool_call_id = std::string(item["call_id"].string())});
  } else if (type != "reasoning") {
    item["type"].refuse(fmt::format("is {}, which is not supported", json::excerpt(type)));
  } else if (!item["content"].is_empty()) {
    open_answer(false).reasoning += read_content(item["content"], context);
  }
}

/// The tools in the shape of chat completions, which is what chat templates take.
std::string read_tools(const json::value& tools, const parse_context& context) {
  if (tools.is_empty()) {
    return {};
  }
  json::writer out;
  out.begin_array();
  for (const auto& tool : tools.items(context.options.requests.max_list_items)) {
    expect_function(tool);
    out.begin_object().field("type", "function").key("function").begin_object();
    out.field("name", tool["name"].string());
    for (const auto* key : {"description", "parameters"}) {
      if (const auto field = tool[key]) {
        out.key(key).raw(field.dump());
      }
    }
    out.end_object().end_object();
  }
  return out.end_array().take();
}

chat_prompt read_turn(const json::value& request, const parse_context& context) {
  chat_prompt chat;
  if (const auto instructions = request["instructions"]; !instructions.is_empty()) {
    chat.messages.push_back({.role = "system", .content = std::string(instructions.string())});
  }
  if (const auto input = request["input"]; input.is(json::kind::string)) {
    chat.messages.push_back({.role = "user", .content = std::string(input.string())});
  } else {
    for (const auto& item : input.items(context.options.requests.max_list_items)) {
      add_input_item(item, context, chat.messages);
    }
  }
  chat.tools = read_tools(request["tools"], context);
  read_chat_settings(request, chat);
  return chat;
}

void refuse_unsupported_features(const json::value& request, const parse_context& context) {
  refuse_unsupported(request,
                     {"conversation", "prompt", "top_logprobs", "context_management", "rid"});
  refuse_structured_format(request["text"]["format"]);
  if (const auto truncation = request["truncation"];
      truncation.string_or("disabled") != "disabled") {
    truncation.refuse("is not supported: Troupe never shortens a prompt");
  }
  if (request["n"].integer_or(1) != 1) {
    request["n"].refuse("must be 1");
  }
  for (const auto& extra : request["include"].items(context.options.requests.max_list_items)) {
    if (extra.string() == "message.output_text.logprobs") {
      extra.refuse("is not supported; /v1/chat/completions gives log-probabilities");
    }
  }
}

std::string repeated_settings(const json::value& request, const generate_request& asked,
                              const parse_context& context) {
  json::writer out;
  out.field("model", read_name(request["model"], context.options.served_model_name));
  out.field("temperature", asked.sampling.temperature).field("top_p", asked.sampling.top_p);
  for (const auto& [key, fallback] : {std::pair{"instructions", "null"},
                                      {"max_output_tokens", "null"},
                                      {"previous_response_id", "null"},
                                      {"metadata", "{}"},
                                      {"tools", "[]"},
                                      {"tool_choice", R"("auto")"},
                                      {"parallel_tool_calls", "true"},
                                      {"store", "true"}}) {
    out.key(key).raw(request[key] ? request[key].dump() : fallback);
    if (out.text().size() > max_repeated_bytes) {
      request[key].refuse("is too large: instructions, metadata and tools may come to 8 MiB");
    }
  }
  out.key("text").raw(R"({"format":{"type":"text"}})").field("truncation", "disabled");
  return out.take();
}

response_request read_request(const json::value& request, const std::string& stream_id,
                              const parse_context& context) {
  refuse_unsupported_features(request, context);
  response_request parsed{.previous_id = read_name(request["previous_response_id"]),
                          .has_instructions = !request["instructions"].is_empty(),
                          .store = request["store"].boolean_or(true)};
  auto& call = parsed.call;
  auto& asked = call.prompts.emplace_back(
      read_openai_sampling(request, chat_sampling_defaults(context), context));
  auto chat = read_turn(request, context);
  if (const auto limit = request["max_output_tokens"]) {
    asked.stop.max_tokens = limit.integer();
  }
  const bool generates = request["generate"].boolean_or(true);
  if (!generates) {
    // Without the opening of an answer, the prompt is a prefix of whatever turn comes next.
    chat.add_generation_prompt = false;
    chat.choice = tool_choice::automatic;
    asked.stop = {.max_tokens = 0};
  } else if (parsed.previous_id.empty() && request["input"].is_empty()) {
    request["input"].refuse("is required");
  }
  asked.prompt = std::move(chat);

  read_identity(request, call);
  call.ids = {random_id("resp_")};
  call.field_names = {
      {"prompt", "input"}, {"messages", "input"}, {"max_tokens", "max_output_tokens"}};
  const auto result = std::make_shared<response_result>();
  call.reply = make_response_reply(
      {call.ids.front(), stream_id, repeated_settings(request, asked, context), generates}, result);
  parsed.result = result;
  return parsed;
}

}  // namespace

response_request parse_response_request(std::string_view body, const parse_context& context) {
  const json::document document(body, context.options.requests.max_json_depth);
  refuse_unsupported(document.root(), {"background"});
  auto parsed = read_request(document.root(), "", context);
  parsed.call.stream = document.root()["stream"].boolean_or(false);
  return parsed;
}

socket_message parse_socket_message(std::string_view text, const parse_context& context) {
  socket_message message;
  try {
    const json::document document(text, context.options.requests.max_json_depth);
    const auto& root = document.root();
    message.stream_id = read_name(root["stream_id"]);
    if (const auto type = root["type"]; type.string() == "response.create") {
      auto parsed = read_request(root, message.stream_id, context);
      parsed.call.stream = true;
      message.content = std::move(parsed);
    } else if (type.string() == "response.cancel") {
      message.content = response_cancellation{read_name(root["response_id"])};
    } else {
      type.refuse("must be response.create or response.cancel");
    }
  } catch (const failure& refused) {
    message.content = to_api_error(refused.to_error());
  }
  return message;
}

std::string socket_error_event(const api_error& cause, std::string_view stream_id) {
  json::writer out;
  out.begin_object().field("type", "error").field("status", cause.status);
  if (!stream_id.empty()) {
    out.field("stream_id", stream_id);
  }
  write_error(out.key("error"), cause);
  return out.end_object().take();
}

}  // namespace troupe::server
