#include "troupe/server/dialects/openai/conversation.hpp"

#include <fmt/core.h>

#include "troupe/server/dialects/fields.hpp"
#include "troupe/server/dialects/openai/response_tools.hpp"

namespace troupe::server {
namespace {

void expect_function(const json::value& tool) {
  tool.expect(json::kind::object);
  if (const auto type = tool["type"]; type.string_or("function") != "function") {
    type.refuse(fmt::format("is {}; only functions are supported", json::excerpt(type.string())));
  }
}

std::string_view read_part(const json::value& part) {
  if (part.is(json::kind::string)) {
    return part.string();
  }
  const auto type = part["type"].string_or("text");
  if (type == "refusal") {
    return part["refusal"].string();
  }
  if (type != "text" && type != "input_text" && type != "output_text" && type != "reasoning_text") {
    part.refuse(fmt::format("has the type {}; only text is supported", json::excerpt(type)));
  }
  return part["text"].string();
}

/// An assistant's content, some of whose parts may be its thinking.
void read_reply(const json::value& content, const parse_context& context, chat_message& message) {
  if (!content.is(json::kind::array)) {
    message.content = content.string_or("");
    return;
  }
  for (const auto& part : content.items(context.options.requests.max_list_items)) {
    if (part.is(json::kind::object) && part["type"].string_or("") == "thinking") {
      message.reasoning += read_content(part["thinking"], context);
    } else {
      message.content += read_part(part);
    }
  }
}

chat_message read_message(const json::value& item, const parse_context& context) {
  item.expect(json::kind::object);
  refuse_unsupported(item, {"function_call", "audio"});
  chat_message message;
  message.role = read_role(item["role"]);
  if (const auto content = item["content"]; message.role == "assistant") {
    read_reply(content, context, message);
  } else if (content || message.role == "user") {
    message.content = read_content(content, context);
  }
  message.name = item["name"].string_or("");
  if (const auto reasoning = item["reasoning_content"].string_or(
          item["reasoning"].is(json::kind::string) ? item["reasoning"].string() : "");
      !reasoning.empty()) {
    message.reasoning = reasoning;
  }
  message.tool_call_id = item["tool_call_id"].string_or("");
  for (const auto& call : item["tool_calls"].items(context.options.requests.max_list_items)) {
    expect_function(call);
    const auto function = call["function"];
    message.tool_calls.push_back({.id = std::string(call["id"].string_or("")),
                                  .name = std::string(function["name"].string()),
                                  .arguments = read_arguments(function["arguments"])});
  }
  return message;
}

/// In chats the name is one level further down than in responses.
std::string read_chosen_name(const json::value& chosen) {
  if (chosen["type"].string_or("") != "custom") {
    expect_function(chosen);
  }
  const auto named = chosen["function"] ? chosen["function"] : chosen;
  return function_name(named["namespace"].string_or(""), named["name"].string());
}

void read_tool_choice(const json::value& choice, const parse_context& context, chat_prompt& chat) {
  auto mode = choice;
  if (choice.is(json::kind::object)) {
    if (choice["type"].string_or("") != "allowed_tools") {
      chat.choice = tool_choice::named;
      chat.named_tool = read_chosen_name(choice);
      return;
    }
    const auto allowed = choice["allowed_tools"] ? choice["allowed_tools"] : choice;
    for (const auto& tool : allowed["tools"].items(context.options.requests.max_list_items)) {
      if (!is_hosted(tool["type"].string_or(""))) {
        chat.allowed_tools.push_back(read_chosen_name(tool));
      }
    }
    mode = allowed["mode"];
  }
  const bool allows_none = choice.is(json::kind::object) && chat.allowed_tools.empty();
  if (const auto name = mode.string_or("auto"); name == "none" || (name == "auto" && allows_none)) {
    chat.choice = tool_choice::none;
  } else if (name == "required" && allows_none) {
    choice.refuse("demands a call, but allows no function");
  } else if (name == "required") {
    chat.choice = tool_choice::required;
  } else if (name != "auto") {
    mode.refuse("must be none, auto, required or a function");
  }
}

thinking_wish read_effort(const json::value& request) {
  const auto settings = request["reasoning"];
  const auto effort =
      settings.is(json::kind::object) ? settings["effort"] : request["reasoning_effort"];
  return effort ? thinking_wish{effort.string() != "none", effort.string()} : thinking_wish();
}

}  // namespace

std::string read_content(const json::value& content, const parse_context& context) {
  if (!content.is(json::kind::array)) {
    return std::string(content.string());
  }
  std::string text;
  for (const auto& part : content.items(context.options.requests.max_list_items)) {
    text += read_part(part);
  }
  return text;
}

std::string read_role(const json::value& role) {
  const auto name = role.string();
  if (name == "system" || name == "developer") {
    return "system";
  }
  if (name == "tool" || name == "function") {
    return "tool";
  }
  if (name != "user" && name != "assistant") {
    role.refuse("must be system, developer, user, assistant, tool or function");
  }
  return std::string(name);
}

std::string read_arguments(const json::value& arguments) {
  return arguments.is(json::kind::object) ? arguments.dump()
                                          : std::string(arguments.string_or("{}"));
}

void read_chat_settings(const json::value& request, const parse_context& context,
                        chat_prompt& chat) {
  read_tool_choice(request["tool_choice"], context, chat);
  chat.parallel_tool_calls = request["parallel_tool_calls"].boolean_or(true);
  chat.template_arguments = template_arguments(request, read_effort(request), context);
  if (const auto budget = request["thinking_token_budget"]; budget && budget.integer() != -1) {
    chat.thinking_budget = budget.integer();
  }
}

chat_prompt read_chat_prompt(const json::value& request, const parse_context& context) {
  refuse_unsupported(request, {"functions", "chat_template", "documents"});
  const auto limit = context.options.requests.max_list_items;
  chat_prompt chat;
  const auto messages = request["messages"];
  messages.expect(json::kind::array);
  std::int64_t calls = 0;
  for (const auto& item : messages.items(limit)) {
    chat.messages.push_back(read_message(item, context));
    if ((calls += std::ssize(chat.messages.back().tool_calls)) > limit) {
      messages.refuse(fmt::format("have more than {} tool calls in all (--max-list-items)", limit));
    }
  }
  if (chat.messages.empty()) {
    messages.refuse("must not be empty");
  }
  if (const auto tools = request["tools"]; !tools.is_empty()) {
    for (const auto& tool : tools.items(limit)) {
      expect_function(tool);
      tool["function"]["name"].expect(json::kind::string);
    }
    chat.tools = tools.dump();
  }
  read_chat_settings(request, context, chat);
  chat.add_generation_prompt = request["add_generation_prompt"].boolean_or(true);
  chat.separate_reasoning = request["separate_reasoning"].boolean_or(true);
  chat.continue_final_message = request["continue_final_message"].boolean_or(false);
  return chat;
}

}  // namespace troupe::server
