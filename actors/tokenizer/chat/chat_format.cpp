#include "troupe/actors/tokenizer/chat/chat_format.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "troupe/actors/tokenizer/chat/prompt_encoding.hpp"
#include "troupe/actors/tokenizer/chat/tool_declarations.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/actors/tokenizer/jinja/strings.hpp"

namespace troupe::tokenizer {
namespace {

constexpr std::string_view think_begin = "<think>";
constexpr std::string_view think_end = "</think>";

jinja::compiled_template compile(std::string_view source) {
  try {
    return jinja::compiled_template(source);
  } catch (const jinja::fault& fault) {
    throw failure(errc::invalid_model, fmt::format("line {}: {}", fault.line, fault.what()));
  }
}

/// The format that a template writes, with this vocabulary. Null if it is none that we know.
std::unique_ptr<const call_format> find_call_format(std::string_view template_source,
                                                    const vocabulary& words) {
  const auto writes = [&](std::string_view part) {
    return template_source.find(part) != std::string_view::npos;
  };
  if (writes("<|tool_call_argument_begin|>")) {
    return make_kimi_format(words);
  }
  if (writes("<tool_call>")) {
    const auto begin = words.find_marker("<tool_call>");
    const auto end = words.find_marker("</tool_call>");
    return begin && end && writes("<parameter=") ? make_qwen_format({*begin, *end}) : nullptr;
  }
  const auto python_tag = words.find_marker("<|python_tag|>");
  return python_tag && writes(R"({"name": ")") && writes(R"("parameters": )")
             ? make_llama_format(*python_tag)
             : nullptr;
}

std::optional<marker_pair> find_think_markers(std::string_view source, const vocabulary& words) {
  const auto begin = words.find_marker(think_begin);
  const auto end = words.find_marker(think_end);
  const bool is_used = source.find("think>") != std::string_view::npos;
  return begin && end && is_used ? std::optional(marker_pair{*begin, *end}) : std::nullopt;
}

bool forces_call(const chat_prompt& chat) {
  return chat.choice == tool_choice::required || chat.choice == tool_choice::named;
}

jinja::traced_text cut_at_open_end(const jinja::traced_text& rendered) {
  const auto& spans = rendered.given();
  const auto end = std::find_if(spans.rbegin(), spans.rend(),
                                [](const auto& each) { return each.source == open_end_origin; });
  if (end == spans.rend()) {
    throw failure(errc::invalid_request,
                  "the chat template leaves out the last message, so it cannot be continued",
                  "continue_final_message");
  }
  const auto kept = rendered.bytes().substr(0, end->begin);
  const bool trims = end->end - end->begin < open_end.size();
  return rendered.slice(trims ? jinja::strip(kept, jinja::sides::right) : kept);
}

}  // namespace

chat_format::chat_format(std::string_view source, const text_encoder& encoder,
                         std::map<std::string, std::string> named_tokens)
    : template_(compile(source)),
      encoder_(encoder),
      conventions_{encoder.words(), std::move(named_tokens),
                   find_call_format(source, encoder.words()),
                   find_think_markers(source, encoder.words())} {
  check_writes_messages();
  limits_ = {.one_instruction = !writes_all_instructions(), .one_call = !writes_all_calls()};
}

jinja::traced_text chat_format::render_trial(std::vector<chat_message> messages) const {
  const chat_prompt trial{.messages = std::move(messages)};
  const template_variables variables(trial, jinja::value::none(), conventions_,
                                     jinja::json_reader(client_origin));
  return template_.render(variables.with(variables.messages(), true));
}

/// A template may refuse further system messages, but may also pass over them in silence.
bool chat_format::writes_all_instructions() const {
  const std::vector<chat_message> messages{{"system", "<1>"}, {"system", "<2>"},
                                           {"user", "<3>"},   {"assistant", "<4>"},
                                           {"system", "<5>"}, {"user", "<6>"}};
  try {
    const auto prompt = render_trial(messages);
    return std::ranges::all_of(messages, [&](const chat_message& message) {
      return !is_instruction(message) ||
             prompt.bytes().find(message.content) != std::string_view::npos;
    });
  } catch (const jinja::fault&) {
    return false;
  }
}

/// Any text is valid Jinja, an error page too, and would then be the prompt of every chat.
void chat_format::check_writes_messages() const {
  try {
    if (render_trial({{"user", "Hello"}}).given().empty()) {
      throw failure(errc::invalid_model,
                    "it is no chat template: it never writes a user's message");
    }
  } catch (const jinja::fault&) {
    // It may need a system message or a variable. A chat that lacks those gets the error.
  }
}

bool chat_format::writes_all_calls() const {
  const chat_message reply{.role = "assistant",
                           .tool_calls = {{"1", "<1>", "{}"}, {"2", "<2>", "{}"}}};
  try {
    const auto prompt = render_trial({{"user", "Hello"}, reply});
    const auto writes = [&](auto name) { return prompt.bytes().find(name) != std::string::npos; };
    return writes("<1>") == writes("<2>");
  } catch (const jinja::fault&) {
    return false;
  }
}

rendered_chat chat_format::render(const chat_prompt& chat, token_buffer& output) const {
  try {
    const auto fitted = fit_history(chat, limits_);
    return write_prompt(fitted ? *fitted : chat, output);
  } catch (const jinja::fault& fault) {
    const auto place = fault.line > 0 ? fmt::format(" at line {}", fault.line) : "";
    throw failure(errc::invalid_request,
                  fmt::format("the chat template fails{}: {}", place, fault.what()), "messages");
  }
}

rendered_chat chat_format::write_prompt(const chat_prompt& chat, token_buffer& output) const {
  jinja::json_reader json(client_origin);
  auto tools = offered_tools(chat, json);
  const bool offers_tools = !tools.signatures.empty();
  template_variables variables(chat, tools.tools, conventions_, json);
  if (forces_call(chat) && conventions_.think) {
    variables.set("enable_thinking", jinja::value::boolean(false));
  }
  const bool opens_reply = chat.add_generation_prompt && !chat.continue_final_message;
  auto text = template_.render(variables.with(variables.messages(), opens_reply));
  if (chat.continue_final_message) {
    text = cut_at_open_end(text);
  }

  const auto offsets = find_boundaries(chat, offers_tools, variables, text.bytes());
  auto boundaries = encode_rendered(text, variables.runs(), offsets, encoder_, output);
  std::erase(boundaries, 0);
  boundaries.erase(std::unique(boundaries.begin(), boundaries.end()), boundaries.end());

  reply_rules reply;
  const bool is_reasoning = ends_in_reasoning(text);
  if (conventions_.think && opens_reply && chat.separate_reasoning) {
    reply.reasoning = is_reasoning ? reasoning_start::open : reasoning_start::possible;
  }
  if (offers_tools) {
    reply.first_call_number = variables.next_call_number();
    reply.tools = std::move(tools.signatures);
    add_tool_rules(chat, is_reasoning, reply);
  }
  return {std::move(boundaries), std::move(reply)};
}

tool_declarations chat_format::offered_tools(const chat_prompt& chat,
                                             jinja::json_reader& json) const {
  auto tools = parse_tool_declarations(chat.tools, conventions_.are_kimis(), json);
  check_tool_choice(chat, tools);
  if (tools.signatures.empty() || chat.choice == tool_choice::none) {
    return {};
  }
  if (!template_.mentions("tools")) {
    throw failure(errc::invalid_request,
                  "this model's chat template has no place for tools; leave them out, or set "
                  "tool_choice to none",
                  "tools");
  }
  if (!conventions_.calls) {
    throw failure(errc::invalid_request,
                  "this model's format for tool calls is not supported; leave tools out, or set "
                  "tool_choice to none",
                  "tools");
  }
  return tools;
}

/// The offsets of `sequence_spec::boundaries`, ascending.
std::vector<std::size_t> chat_format::find_boundaries(const chat_prompt& chat, bool offers_tools,
                                                      const template_variables& variables,
                                                      std::string_view rendered) const {
  const auto& messages = chat.messages;
  const bool opens_reply = chat.add_generation_prompt && !chat.continue_final_message;
  std::vector offsets{opens_reply ? end_of_messages(messages.size(), variables, rendered)
                                  : rendered.size()};
  const auto add = [&](std::size_t count) {
    if (count < messages.size()) {
      offsets.push_back(std::min(end_of_messages(count, variables, rendered), offsets.front()));
    }
  };
  if (offers_tools || is_instruction(messages.front())) {
    add(std::find_if_not(messages.begin(), messages.end(), is_instruction) - messages.begin());
  }
  // The thinking since the last user's message is dropped once there is another.
  const auto last_user = std::find_if(messages.rbegin(), messages.rend(),
                                      [](const auto& message) { return message.role == "user"; });
  if (conventions_.think && last_user != messages.rend()) {
    add(messages.rend() - last_user);
  }
  std::sort(offsets.begin(), offsets.end());
  return offsets;
}

/// How much of `rendered` a chat with only its first `count` messages shares. A template need not
/// write a message in one place, so this is found by rendering that chat.
std::size_t chat_format::end_of_messages(std::size_t count, const template_variables& variables,
                                         std::string_view rendered) const {
  jinja::value::list messages(variables.messages().begin(),
                              variables.messages().begin() + static_cast<std::ptrdiff_t>(count));
  // Some templates refuse instructions without a question, so the second try adds one.
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      const auto shorter = template_.render(variables.with(messages, false));
      const auto bytes = shorter.bytes();
      return std::mismatch(bytes.begin(), bytes.end(), rendered.begin(), rendered.end()).first -
             bytes.begin();
    } catch (const jinja::fault&) {
      messages.push_back(stand_in_message());
    }
  }
  return 0;
}

bool chat_format::ends_in_reasoning(const jinja::traced_text& rendered) const {
  const auto own_tail =
      rendered.bytes().substr(rendered.given().empty() ? 0 : rendered.given().back().end);
  return conventions_.think && trim_end(own_tail).ends_with(think_begin);
}

void chat_format::add_tool_rules(const chat_prompt& chat, bool is_reasoning,
                                 reply_rules& rules) const {
  const auto& calls = *conventions_.calls;
  const bool is_named = chat.choice == tool_choice::named;
  rules.parse_tool_calls = true;
  if (forces_call(chat)) {
    jinja::traced_text opening(is_reasoning ? fmt::format("{}\n\n", think_end) : "");
    opening.append(calls.opening(is_named ? chat.named_tool : "", rules.first_call_number));
    token_buffer forced;
    encode_rendered(opening, {}, {}, encoder_, forced);
    rules.forced_tokens = std::move(forced.tokens);
  }
  // A second call could name another function.
  rules.is_one_call = is_named || !chat.parallel_tool_calls;
  if (const auto brackets = calls.brackets(); rules.is_one_call && !brackets.empty()) {
    rules.stop_tokens.push_back(brackets.front().end);
  }
}

std::unique_ptr<reply_parser> chat_format::make_parser(const reply_rules& rules) const {
  auto answer = rules.parse_tool_calls && conventions_.calls
                    ? conventions_.calls->make_parser(rules)
                    : nullptr;
  if (rules.reasoning == reasoning_start::never || !conventions_.think) {
    return answer;
  }
  return make_reasoning_parser(*conventions_.think, rules.reasoning == reasoning_start::open,
                               std::move(answer));
}

}  // namespace troupe::tokenizer
