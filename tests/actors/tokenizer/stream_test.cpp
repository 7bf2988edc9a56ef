#include <algorithm>
#include <random>

#include <boost/test/unit_test.hpp>

#include "scripted_stream.hpp"

namespace troupe::tokenizer::test {
namespace {

constexpr auto section = "<|tool_calls_section_begin|>";
constexpr auto section_end = "<|tool_calls_section_end|>";

std::string call(const std::string& id, const std::string& arguments) {
  return "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|>" + arguments +
         "<|tool_call_end|>";
}

std::string parsed(const std::string& reply) {
  scripted_stream script({}, {.parse_tool_calls = true, .first_call_number = 2});
  script.say(encode(reply));
  script.end(finish_reason::stop, im_end);
  return script.summary();
}

/// What stop strings mean: the first to be complete cuts the text, and among those the longest.
std::string cut_by_definition(const std::string& text, std::vector<std::string> stops) {
  std::sort(stops.begin(), stops.end(),
            [](const auto& left, const auto& right) { return left.size() > right.size(); });
  for (std::size_t size = 1; size <= text.size(); ++size) {
    for (const auto& stop : stops) {
      if (text.substr(0, size).ends_with(stop)) {
        return text.substr(0, size - stop.size()) + "|" + stop;
      }
    }
  }
  return text;
}

std::string random_text(std::mt19937& random, const std::vector<std::string>& parts,
                        std::size_t most) {
  std::string text;
  for (auto count = 1 + random() % most; count > 0; --count) {
    text += parts[random() % parts.size()];
  }
  return text;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(streams)

BOOST_AUTO_TEST_CASE(characters_span_tokens) {
  scripted_stream script({});
  script.say(byte_tokens("\xE2\x9C\x85\x85ok\xE2\x9C"));
  BOOST_TEST(script.whole().text == "✅�ok");
  script.end(finish_reason::length);
  BOOST_TEST(script.summary() == "✅�ok�");
  BOOST_TEST((script.reason() == finish_reason::length));
}

BOOST_AUTO_TEST_CASE(the_start_of_a_stop_string_is_held_back) {
  scripted_stream script({.stop = {.strings = {"DEFGHIJ"}}});
  script.say(byte_tokens("DEFGHI"));
  BOOST_TEST(script.whole().text == "");
  script.say(byte_tokens("XDEFGHIJsurplus"));
  BOOST_TEST(script.summary() == "DEFGHIX|DEFGHIJ");
  BOOST_TEST(script.whole().tokens.size() == 14U);
  BOOST_TEST(script.effects.dropped.size() == 1U);
  BOOST_TEST(script.stream.closed());
}

BOOST_AUTO_TEST_CASE(stop_options) {
  scripted_stream early({.stop = {.min_tokens = 4, .strings = {"b"}, .keep_stop_text = true}});
  early.say(byte_tokens("abcbd"));
  BOOST_TEST(early.summary() == "abcb|b");

  for (const bool keep : {false, true}) {
    scripted_stream script({.stop = {.keep_stop_text = keep}, .skip_special_tokens = false});
    script.say({eos});
    script.end(finish_reason::stop, im_end);
    BOOST_TEST(script.summary() == (keep ? "[EOS]<|im_end|>" : "[EOS]"));
    BOOST_TEST(script.whole().tokens == tokens({eos, im_end}));
  }
}

BOOST_AUTO_TEST_CASE(stop_strings_follow_their_definition) {
  const std::vector<std::string> parts = {"a", "a", "the", " t", "é", "🎉"};
  std::mt19937 random(3);
  for (int trial = 0; trial < 500; ++trial) {
    const auto text = random_text(random, parts, 30);
    const std::vector stops = {random_text(random, parts, 6), random_text(random, parts, 4) + "a"};
    const auto shared = std::make_shared<std::vector<std::string>>(1, stops.back());
    scripted_stream script({.stop = {.strings = {stops.front()}, .shared_strings = shared}});
    script.say(trial % 2 == 0 ? encode(text) : byte_tokens(text));
    script.end(finish_reason::length);
    BOOST_TEST(script.summary() == cut_by_definition(text, stops));
  }
}

BOOST_AUTO_TEST_CASE(tool_calls_are_numbered_and_keep_their_bytes) {
  BOOST_TEST(parsed(std::string("Wait. ") + section + call("functions.f:0", " {\"a\" : \"é\"}\n") +
                    "\n" + call(" g.h-2 ", "") + section_end + " Done.") ==
             "Wait. {functions.f:2 f  {\"a\" : \"é\"}\n}{functions.g.h-2:3 g.h-2 {}} Done.");
}

BOOST_AUTO_TEST_CASE(a_malformed_call_loses_no_text) {
  BOOST_TEST(parsed(call("f:1", "{}")) == "{functions.f:2 f {}}");
  BOOST_TEST(parsed(section + call("", "{}")) == "{}");
  BOOST_TEST(parsed(std::string(section) + " I cannot.") == "I cannot.");
  BOOST_TEST(parsed("<|tool_call_begin|>Sorry") == "Sorry");
  BOOST_TEST(parsed("a<|tool_call_argument_begin|>b<|tool_calls_section_end|>c") == "abc");
}

BOOST_AUTO_TEST_CASE(a_call_changes_stop_but_not_length) {
  for (const auto reason : {finish_reason::stop, finish_reason::length}) {
    scripted_stream script({.stop = {.strings = {"\n"}}}, {.parse_tool_calls = true});
    script.say(encode("<|tool_call_begin|>f<|tool_call_argument_begin|>{\n}"));
    script.end(reason, reason == finish_reason::stop ? std::optional(call_end) : std::nullopt);
    BOOST_TEST(script.summary() == "{functions.f:0 f {\n}}");
    BOOST_TEST(
        (script.reason() == (reason == finish_reason::stop ? finish_reason::tool_calls : reason)));
  }
}

BOOST_AUTO_TEST_CASE(only_calls_that_can_be_run_end_as_tool_calls) {
  for (const auto& [arguments, can_be_run] :
       {std::pair{"", true}, {R"({"a": "\ud83d"} )", true}, {R"({"a": ")", false}, {"[]", false}}) {
    scripted_stream script({}, {.parse_tool_calls = true});
    script.say(encode(call("f", arguments) + call("g", "{}")));
    script.end(finish_reason::stop);
    BOOST_TEST((script.reason() == (can_be_run ? finish_reason::tool_calls : finish_reason::stop)),
               arguments);
  }
}

BOOST_AUTO_TEST_CASE(scores_come_with_their_bytes) {
  scripted_stream script({.logprobs = {.output = true, .prompt_after = 1}});
  const auto brace = byte_tokens("{").front();
  script.stream.read(
      {sequence_id(1), {brace}, {token_score{{brace, -1}, {{eos, -2}}}}, {{{im_end, -3}}}},
      script.effects);

  const auto& delta = script.effects.deltas.at(0);
  BOOST_TEST(delta.prompt_scores.at(0).actual.token.bytes == "<|im_end|>");
  BOOST_TEST(delta.scores.at(0).actual.token.bytes == "{");
  BOOST_TEST(delta.scores[0].top.at(0).token.bytes == "[EOS]");
}

BOOST_AUTO_TEST_CASE(no_split_or_window_changes_the_reply) {
  const std::vector<std::string> parts = {section,
                                          section_end,
                                          "<|tool_call_begin|>",
                                          "<|tool_call_argument_begin|>",
                                          call("functions.f:0", "{\"the\": \"你好\"}"),
                                          "<|tool_call_end|>",
                                          " the",
                                          " ",
                                          "\n",
                                          "🎉",
                                          "[EOS]"};
  std::mt19937 random(4);
  for (int trial = 0; trial < 400; ++trial) {
    const auto reply = encode(random_text(random, parts, 16));
    generate_request request{.stop = {.strings = {"e \n", "🎉🎉"}}};
    scripted_stream whole_tokens(request, {.parse_tool_calls = true});
    whole_tokens.say(reply);
    whole_tokens.end(finish_reason::stop, im_end);

    request.window = 1;
    scripted_stream bytes(request, {.parse_tool_calls = true});
    for (const auto token : reply) {
      bytes.say(token < first_marker ? byte_tokens(demo().spell(token).bytes) : tokens{token});
      bytes.stream.acknowledge(random() % 3 == 0 ? 1 : 0, bytes.effects);
    }
    bytes.end(finish_reason::stop, im_end);
    bytes.stream.acknowledge(1, bytes.effects);
    BOOST_TEST(bytes.summary() == whole_tokens.summary(), decode(reply));
    BOOST_TEST((bytes.reason() == whole_tokens.reason()));
  }
}

BOOST_AUTO_TEST_CASE(a_closed_window_merges_output_and_is_fair_to_samples) {
  scripted_stream script({.samples = 2, .window = 1});
  const auto& deltas = script.effects.deltas;
  script.say(byte_tokens("a"));
  script.say(byte_tokens("xy"), 1);
  script.say(byte_tokens("bc"));
  script.end(finish_reason::length);
  BOOST_TEST(deltas.size() == 1U);

  script.stream.acknowledge(100, script.effects);
  BOOST_TEST_REQUIRE(deltas.size() == 2U);
  BOOST_TEST(deltas[1].text == "xy");

  script.stream.abort({finish_reason::cancelled}, script.effects);
  BOOST_TEST_REQUIRE(deltas.size() == 4U);
  BOOST_TEST((deltas[2].text == "bc" && deltas[2].end.value().reason == finish_reason::length));
  BOOST_TEST((deltas[3].sample == 1 && deltas[3].end.value().reason == finish_reason::cancelled));
  BOOST_TEST((script.effects.dropped == std::vector{sequence_id(2)}));
  BOOST_TEST(script.stream.closed());
}

BOOST_AUTO_TEST_CASE(a_slow_reader_is_cut_off) {
  scripted_stream script({.window = 1});
  script.say(tokens(1 + max_unread, 'a'));
  BOOST_TEST(!script.stream.closed());
  script.say({'a', 'a'});
  BOOST_TEST((script.whole().end.value().error.value().code == errc::slow_reader));
  BOOST_TEST(script.effects.dropped.size() == 1U);
}

BOOST_AUTO_TEST_CASE(unread_alternatives_count_against_the_limit) {
  scripted_stream script({.logprobs = {.output = true, .top = 72}, .window = 1});
  script.say(tokens(1 + max_unread / 10, 'a'));
  BOOST_TEST(!script.stream.closed());
  script.say({'a'});
  BOOST_TEST(script.stream.closed());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
