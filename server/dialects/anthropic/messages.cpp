#include "troupe/server/dialects/anthropic/messages.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/core.h>

#include "troupe/config/support/json_syntax.hpp"
#include "troupe/server/dialects/fields.hpp"
#include "troupe/server/dialects/openai/openai.hpp"

namespace troupe::server {
namespace {

/// Claude Code starts its system prompt with this line, which may differ in each request.
constexpr std::string_view billing_header = "x-anthropic-billing-header:";

void append_paragraph(std::string& text, std::string_view paragraph) {
  text.append(text.empty() || paragraph.empty() ? "" : "\n\n").append(paragraph);
}

/// Tools that Anthropic's servers would run. Troupe cannot, so the model is not told of them.
bool is_hosted(std::string_view type) {
  return std::ranges::any_of(std::array{"web_", "code_execution", "tool_search", "mcp_", "advisor"},
                             [&](std::string_view start) { return type.starts_with(start); });
}

class conversation_reader {
public:
  conversation_reader(const json::value& request, const parse_context& context)
      : request_(request), context_(context), limit_(context.options.requests.max_list_items) {}

  /// `body` is the text of the request.
  chat_prompt read(std::string_view body) && {
    read_tools();
    read_tool_choice(request_["tool_choice"]);
    read_thinking();
    if (auto system = read_text(request_["system"], true); !system.empty()) {
      chat_.messages.push_back({.role = "system", .content = std::move(system)});
    }
    // In a call's input each digit counts.
    std::optional<json::document> exact;
    if (const auto quoted = json::quote_long_integers(body); quoted.size() != body.size()) {
      exact.emplace(quoted, context_.options.requests.max_json_depth);
    }
    const auto messages = (exact ? exact->root() : request_)["messages"];
    messages.expect(json::kind::array);
    if (messages.is_empty()) {
      messages.refuse("must not be empty");
    }
    for (const auto& message : messages.items(limit_)) {
      read_message(message);
    }
    const auto& last = chat_.messages.back();
    chat_.continue_final_message = last.role == "assistant" && last.tool_calls.empty();
    return std::move(chat_);
  }

private:
  void read_tools() {
    const auto tools = request_["tools"].items(limit_);
    // Nothing could reveal a deferred tool if the search for it is a hosted tool.
    const bool may_defer = std::ranges::none_of(tools, [](const auto& tool) {
      return tool["type"].string_or("").starts_with("tool_search");
    });
    json::writer all;
    for (const auto& tool : tools) {
      if (const auto type = tool["type"].string_or("custom"); is_hosted(type)) {
        continue;
      } else if (type != "custom") {
        tool["type"].refuse(
            fmt::format("is {}, which only Anthropic's models know; give the tool an input_schema",
                        json::excerpt(type)));
      }
      auto declared = function_tool(tool["name"].string(), tool["description"].string_or(""),
                                    tool["input_schema"].dump(), tool["strict"].boolean_or(false));
      all.raw(declared);
      if (may_defer && tool["defer_loading"].boolean_or(false)) {
        chat_.unlisted_tools.emplace_back(tool["name"].string());
        unrevealed_.emplace(tool["name"].string(), std::move(declared));
      }
    }
    chat_.tools = all.text().empty() ? "" : fmt::format("[{}]", all.text());
  }

  void read_tool_choice(const json::value& choice) {
    chat_.parallel_tool_calls = !choice["disable_parallel_tool_use"].boolean_or(false);
    if (const auto type = choice["type"].string_or("auto"); type == "any") {
      chat_.choice = tool_choice::required;
    } else if (type == "none") {
      chat_.choice = tool_choice::none;
    } else if (type == "tool") {
      chat_.choice = tool_choice::named;
      chat_.named_tool = choice["name"].string();
    } else if (type != "auto") {
      choice["type"].refuse("must be auto, any, tool or none");
    }
  }

  void read_thinking() {
    const auto thinking = request_["thinking"];
    thinking_wish wish{.effort = request_["output_config"]["effort"].string_or("")};
    if (thinking) {
      wish.is_on = thinking["type"].string() != "disabled";
    }
    chat_.template_arguments = template_arguments(request_, wish, context_);
    if (const auto budget = thinking["budget_tokens"]) {
      chat_.thinking_budget = budget.integer();
    }
  }

  void read_message(const json::value& message) {
    message.expect(json::kind::object);
    const auto content = message["content"];
    if (const auto role = message["role"].string(); role == "system") {
      chat_.messages.push_back({.role = "system", .content = read_text(content, true)});
    } else if (role == "user") {
      read_user(content);
    } else if (role == "assistant") {
      read_assistant(content);
    } else {
      message["role"].refuse("must be user, assistant or system");
    }
  }

  /// Each result becomes a message of its own, and any other blocks one after those.
  void read_user(const json::value& content) {
    chat_message said{.role = "user"};
    const auto before = chat_.messages.size();
    for (const auto& block : blocks_of(content)) {
      if (type_of(block) == "tool_result") {
        count_item(content);
        const auto* prefix = block["is_error"].boolean_or(false) ? "Error: " : "";
        chat_.messages.push_back({.role = "tool",
                                  .content = prefix + read_text(block["content"], false),
                                  .tool_call_id = std::string(block["tool_use_id"].string())});
      } else {
        append_paragraph(said.content, text_of(block));
      }
    }
    if (!said.content.empty() || chat_.messages.size() == before) {
      chat_.messages.push_back(std::move(said));
    }
  }

  /// Some clients send each block of a reply as a message of its own.
  void read_assistant(const json::value& content) {
    if (chat_.messages.empty() || chat_.messages.back().role != "assistant") {
      chat_.messages.push_back({.role = "assistant"});
    }
    chat_message& reply = chat_.messages.back();
    for (const auto& block : blocks_of(content)) {
      if (const auto type = type_of(block); type == "thinking") {
        reply.reasoning += block["thinking"].string_or("");
      } else if (type == "tool_use") {
        count_item(content);
        reply.tool_calls.push_back({std::string(block["id"].string()),
                                    std::string(block["name"].string()),
                                    block["input"] ? block["input"].dump() : "{}"});
      } else if (type != "redacted_thinking") {
        reply.content += text_of(block);
      }
    }
  }

  std::string read_text(const json::value& content, bool is_system) {
    std::string text;
    for (const auto& block : content ? blocks_of(content) : std::vector<json::value>()) {
      const auto whole = text_of(block);
      std::string_view part = whole;
      if (is_system && part.starts_with(billing_header)) {
        part.remove_prefix(std::min(part.find_first_not_of('\n', part.find('\n')), part.size()));
      }
      append_paragraph(text, part);
    }
    return text;
  }

  /// A string counts as one block of text.
  std::vector<json::value> blocks_of(const json::value& content) const {
    return content.is(json::kind::string)
               ? std::vector{content}
               : (content.expect(json::kind::array), content.items(limit_));
  }

  static std::string_view type_of(const json::value& block) {
    return block.is(json::kind::string) ? "text" : block["type"].string();
  }

  std::string text_of(const json::value& block) {
    const auto type = type_of(block);
    if (type == "text") {
      return std::string((block.is(json::kind::string) ? block : block["text"]).string());
    }
    if (type == "document" && block["source"]["type"].string_or("") == "text") {
      return std::string(block["source"]["data"].string());
    }
    if (type != "tool_reference") {
      block.refuse(fmt::format("has the type {}; only text is supported", json::excerpt(type)));
    }
    // Its schema is written here, since adding it to the list would change the prompt's start.
    const auto name = block["tool_name"].string();
    const auto revealed = unrevealed_.extract(name);
    return revealed ? std::move(revealed.mapped()) : std::string(name);
  }

  void count_item(const json::value& content) {
    if (++calls_and_results_ > 2 * std::int64_t{limit_}) {
      content.refuse(fmt::format(
          "brings the calls and their results to more than {} each (--max-list-items)", limit_));
    }
  }

  const json::value& request_;
  const parse_context& context_;
  std::int32_t limit_;
  chat_prompt chat_;
  std::map<std::string_view, std::string> unrevealed_;  ///< Deferred tools, by name.
  std::int64_t calls_and_results_ = 0;
};

}  // namespace

generation_call parse_message(std::string_view body, const parse_context& context) {
  const json::document document(body, context.options.requests.max_json_depth);
  const auto& request = document.root();
  refuse_unsupported(request, {"mcp_servers", "container"});
  if (request["n"].integer_or(1) != 1) {
    request["n"].refuse("must be 1");
  }
  generation_call call;
  auto& asked = call.prompts.emplace_back(
      read_openai_sampling(request, chat_sampling_defaults(context), context, call));
  if (const auto strings = request["stop_sequences"]) {
    asked.stop.shared_strings = read_stop_strings(strings, context);
  }
  call.field_names["thinking_token_budget"] = "thinking.budget_tokens";
  if (const auto limit = request["max_tokens"]) {
    asked.stop.max_tokens = limit.integer();
  }
  asked.stop.fit_max_tokens = true;  // Clients ask for what Anthropic's models allow.
  auto chat = conversation_reader(request, context).read(body);
  if (chat.thinking_budget >= asked.stop.max_tokens && asked.stop.max_tokens) {
    chat.thinking_budget.reset();
  }
  asked.prompt = std::move(chat);
  read_identity(request, call);
  call.ids = {random_id("msg_")};
  call.stream = request["stream"].boolean_or(false);
  call.reply = make_message_reply({call.ids.front(),
                                   read_name(request["model"], context.options.served_model_name),
                                   asked.stop.max_tokens});
  return call;
}

one_or_many<tokenize_request> parse_token_count(std::string_view body,
                                                const parse_context& context) {
  const json::document document(body, context.options.requests.max_json_depth);
  return {{tokenize_request{conversation_reader(document.root(), context).read(body)}}};
}

std::string token_count_reply(const one_or_many<tokenized>& results, const model_info& /*model*/) {
  json::writer out;
  return out.begin_object()
      .field("input_tokens", results.items.front().tokens.size())
      .end_object()
      .take();
}

}  // namespace troupe::server
