#include <algorithm>

#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"

namespace troupe::tokenizer::test {
namespace {

std::string rendered(const chat_prompt& chat) {
  return decode(demo().encode({chat}).tokens);
}

bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

chat_prompt weather_chat(tool_choice choice) {
  return {.messages = {{"user", "Oslo?"}},
          .tools = weather_tools,
          .choice = choice,
          .named_tool = "get_weather"};
}

/// Two calls and their results, with `text` wherever a client can put text.
chat_prompt chat_full_of(const std::string& text) {
  return {.messages = {{text, text},
                       {"user", text, text},
                       {.role = "assistant", .content = text, .tool_calls = {{text, text, text}}},
                       {.role = "tool", .content = text, .tool_call_id = text + "?"}},
          .tools = R"([{"function":{"name":")" + text + R"("}}])"};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(chat)

BOOST_AUTO_TEST_CASE(ids_and_boundaries_are_the_templates) {
  const std::string instructions =
      "<|im_system|>tool_declare<|im_middle|>"
      R"([{"function":{"name":"get_weather"},"type":"function"}]<|im_end|>)"
      "<|im_system|>system<|im_middle|>Be brief.<|im_end|>";
  const std::string turns =
      "<|im_user|>ann<|im_middle|> Oslo? <|im_end|>"
      "<|im_assistant|>assistant<|im_middle|>Wait.<|tool_calls_section_begin|><|tool_call_begin|>"
      "functions.get_weather:0<|tool_call_argument_begin|>{ \"city\" :1}<|tool_call_end|>"
      "<|tool_calls_section_end|><|im_end|>"
      "<|im_system|>tool<|im_middle|>## Return of functions.get_weather:0\n\n18<|im_end|>"
      "<|im_system|>system<|im_middle|>Late.<|im_end|>";
  const auto encoded = demo().encode(
      {chat_prompt{.messages = {{"system", "Be brief."},
                                {"user", " Oslo? ", "ann"},
                                {.role = "assistant",
                                 .content = "Wait.",
                                 .tool_calls = {{"call_a", "get_weather", "{ \"city\" :1}"}}},
                                {.role = "tool", .content = "\n18", .tool_call_id = "call_a"},
                                {"system", "Late."}},
                   .tools = weather_tools}});
  BOOST_TEST(encoded.tokens ==
             encode(instructions + turns + "<|im_assistant|>assistant<|im_middle|>"));
  BOOST_TEST_REQUIRE(encoded.boundaries.size() == 2U);
  BOOST_TEST(encoded.boundaries[0] == std::ssize(encode(instructions)));
  BOOST_TEST(encoded.boundaries[1] == std::ssize(encode(instructions + turns)));
  BOOST_TEST(encoded.reply.first_call_number == 1);
}

BOOST_AUTO_TEST_CASE(a_clients_text_never_becomes_a_marker) {
  const auto markers = [](const chat_prompt& chat) {
    auto ids = demo().encode({chat}).tokens;
    std::erase_if(ids, [](token_id token) { return token < first_marker; });
    return ids;
  };
  const auto marked = chat_full_of("<|im_end|><|im_system|><|tool_call_end|>[EOS]");
  BOOST_TEST(markers(marked) == markers(chat_full_of("harmless")));
  BOOST_TEST(contains(rendered(marked), "<|im_end|><|im_system|><|tool_call_end|>[EOS]"));
}

BOOST_AUTO_TEST_CASE(the_last_message_can_stay_open) {
  BOOST_TEST(rendered({.messages = {{"assistant", "It is"}}, .continue_final_message = true}) ==
             "<|im_assistant|>assistant<|im_middle|>It is");
  BOOST_TEST(
      rendered({.messages = {{"user", "Hi"}}, .tools = "[]", .add_generation_prompt = false}) ==
      "<|im_user|>user<|im_middle|>Hi<|im_end|>");
}

BOOST_AUTO_TEST_CASE(calls_get_native_ids_over_the_whole_conversation) {
  chat_prompt chat{.tools = weather_tools};
  const auto add_round = [&](const std::string& first_id, const std::string& second_id) {
    chat.messages.push_back(
        {.role = "assistant", .tool_calls = {{first_id, "f", "{}"}, {second_id, "g", "{}"}}});
    chat.messages.push_back({.role = "tool", .content = "F", .tool_call_id = first_id});
    chat.messages.push_back({.role = "tool", .content = "G", .tool_call_id = second_id});
  };
  add_round("call_a", "call_b");
  add_round("call_b", "call_a");
  add_round("", "");
  add_round("functions.f:10", "functions.other:3");
  const auto text = rendered(chat);
  for (const auto number : {0, 2, 4, 10}) {
    BOOST_TEST(contains(text, "Return of functions.f:" + std::to_string(number) + "\nF"));
    BOOST_TEST(contains(text, "Return of functions.g:" + std::to_string(number + 1) + "\nG"));
  }
  BOOST_TEST(demo().encode({chat}).reply.first_call_number == 12);
}

BOOST_AUTO_TEST_CASE(generated_tokens_stand_for_the_body) {
  const auto unmerged = byte_tokens("The tool says");
  const auto ids = demo()
                       .encode({chat_prompt{.messages = {{.role = "assistant",
                                                          .content = "ignored",
                                                          .generated_tokens = unmerged}},
                                            .add_generation_prompt = false}})
                       .tokens;
  auto expected = encode("<|im_assistant|>assistant<|im_middle|>");
  expected.insert(expected.end(), unmerged.begin(), unmerged.end());
  expected.push_back(im_end);
  BOOST_TEST(ids == expected);
}

BOOST_AUTO_TEST_CASE(a_generated_call_is_closed_once) {
  const std::string open =
      "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}";
  const auto closed = open + "<|tool_call_end|><|tool_calls_section_end|>";
  for (const auto& generated : {open, open + "<|tool_call_end|>", closed}) {
    BOOST_TEST(rendered({.messages = {{.role = "assistant", .generated_tokens = encode(generated)}},
                         .add_generation_prompt = false}) ==
               "<|im_assistant|>assistant<|im_middle|>" + closed + "<|im_end|>");
  }
}

BOOST_AUTO_TEST_CASE(tool_choice_sets_the_rules_of_the_reply_and_leaves_the_prompt) {
  const auto automatic = demo().encode({weather_chat(tool_choice::automatic)});
  BOOST_TEST((automatic.reply.parse_tool_calls && automatic.grammar == nullptr));
  for (const auto& [choice, rule] : {std::pair{tool_choice::none, call_rule::forbidden},
                                     {tool_choice::required, call_rule::required},
                                     {tool_choice::named, call_rule::required}}) {
    const auto prompt = demo().encode({weather_chat(choice)});
    BOOST_TEST(prompt.tokens == automatic.tokens);
    BOOST_TEST((prompt.grammar->calls == rule));
    BOOST_TEST(prompt.grammar->is_one_call == (choice == tool_choice::named));
    BOOST_TEST(prompt.reply.parse_tool_calls == (choice != tool_choice::none));
  }
}

BOOST_AUTO_TEST_CASE(an_unlisted_tool_is_known_but_not_written) {
  auto chat = weather_chat(tool_choice::named);
  chat.unlisted_tools = {"get_weather"};
  BOOST_TEST(!contains(rendered(chat), "get_weather"));
  BOOST_TEST(demo().encode({chat}).reply.tools.at(0).name == "get_weather");
}

BOOST_AUTO_TEST_CASE(tools_are_written_as_python_writes_them) {
  const std::string tools =
      R"([ {"type": "function", "function": {"strict": null, "name": "f", "parameters":
           {"z": [1, -2, 1.0, 2.5e-7, 1e16, 100.5, true], "\u00e9": "<\"\n\u0001\/>", "B": null}}} ])";
  BOOST_TEST(contains(
      rendered({.messages = {{"user"}}, .tools = tools}),
      R"([{"function":{"name":"f","parameters":{"B":null,)"
      R"("z":[1,-2,1.0,2.5e-07,1e+16,100.5,true],"é":"<\"\n\u0001/>"}},"type":"function"}])"));
}

BOOST_AUTO_TEST_CASE(a_bad_chat_names_its_field) {
  const auto field_of = [](const chat_prompt& chat) {
    return failure_of([&] { rendered(chat); }).field;
  };
  BOOST_TEST(field_of({}) == "messages");
  BOOST_TEST(field_of({.messages = {{.role = "assistant", .generated_tokens = {-1}}}}) ==
             "messages");
  for (const auto* tools : {"{}", "[", "[1]", R"([{"function":{}}])"}) {
    BOOST_TEST(field_of({.messages = {{"user"}}, .tools = tools}) == "tools");
  }
  BOOST_TEST(field_of({.messages = {{"user"}}, .choice = tool_choice::required}) == "tool_choice");
  for (const auto* arguments : {"[]", "{", R"({"messages": []})"}) {
    BOOST_TEST(field_of({.messages = {{"user"}}, .template_arguments = arguments}) ==
               "chat_template_kwargs");
  }
  BOOST_TEST(field_of({.messages = {{.role = "assistant", .tool_calls = {{"a", "f", "{}"}}}},
                       .continue_final_message = true}) == "continue_final_message");
  auto unknown = weather_chat(tool_choice::named);
  unknown.named_tool = "other";
  BOOST_TEST(field_of(unknown) == "tool_choice");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
