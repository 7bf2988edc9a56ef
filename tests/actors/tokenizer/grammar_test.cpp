// Whole replies under a grammar: thinking, calls in each format, stopping, and the process.
#include <boost/test/unit_test.hpp>

#include "grammar_walk.hpp"
#include "scripted_stream.hpp"
#include "troupe/actors/tokenizer/grammar/grammar_process.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/actors/tokenizer/schema/schema_document.hpp"

namespace troupe::tokenizer::test {
namespace {

constexpr std::string_view parameters = R"({"type": "object", "properties": {
    "text": {"type": "string", "minLength": 1, "maxLength": 30}, "code": {"pattern": "^.{2,4}$", "type": "string"},
    "choice": {"enum": ["1", "a b", null]}, "either": {"anyOf": [{"enum": ["3"]}, {"type": "integer", "minimum": 5}]},
    "flag": {"type": "boolean"}, "list": {"type": "array", "items": {"type": "string"}, "maxItems": 2}},
    "required": ["text", "choice", "either"], "additionalProperties": false})";

chat_prompt with_tools(tool_choice choice, bool is_parallel = true, bool is_strict = true) {
  const auto tools = R"([{"function": {"name": "none"}}, {"function": {"name": "f", "strict": )" +
                     std::string(is_strict ? "true" : "false") + R"(, "parameters": )" +
                     std::string(parameters) + "}}]";
  return {.messages = {{"user", "Well?"}},
          .tools = tools,
          .choice = choice,
          .named_tool = "f",
          .parallel_tool_calls = is_parallel};
}

grammar_walk walk_of(const chat_prompt& chat, const model_tokenizer& model,
                     const reply_grammar& answer = {}) {
  return grammar_walk(*model.encode({.prompt = chat, .answer = answer.answer}).grammar, model);
}

std::string qwen_call(const std::string& name, const std::string& body = "") {
  return "<tool_call>\n<function=" + name + ">\n" + body + "</function>\n</tool_call>";
}

}  // namespace

BOOST_AUTO_TEST_SUITE(grammars)

BOOST_AUTO_TEST_CASE(whatever_a_call_grammar_admits_is_read_as_calls_that_fit) {
  schema::schema_document document(jinja::from_json(parameters, 0).value(), true);
  std::mt19937 random(1);
  for (const auto* model : {&demo(), &qwen_like(), &hermes_like(), &llama_like()}) {
    tokens closers;
    for (const auto* text : {"\"", "}", "]", "\n", "<", "/", "p", "a", "r", "m", "e", "t", ">", "f",
                             "</think>", "</tool_call>"}) {
      closers.push_back(encode(text, *model).front());
    }
    std::int32_t checked = 0;
    for (const auto choice : {tool_choice::required, tool_choice::named}) {
      const auto prompt = model->encode({with_tools(choice)});
      grammar_walk walk(*prompt.grammar, *model);
      for (int trial = 0; trial < 20; ++trial) {
        const auto reply = walk.random_reply(random, closers);
        if (!reply) {
          continue;
        }
        BOOST_TEST_INFO_SCOPE(decode(*reply, *model));
        scripted_stream stream({}, prompt.reply, *model);
        stream.say(*reply);
        stream.end(finish_reason::stop);
        const auto whole = stream.whole();
        BOOST_TEST((stream.reason() == finish_reason::tool_calls && whole.text.empty()));
        BOOST_TEST((choice == tool_choice::required || whole.tool_calls.size() == 1));
        for (const auto& call : whole.tool_calls) {
          const auto arguments = jinja::from_json(call.arguments, 0).value();
          BOOST_TEST((call.name == "f" ? document.admits({{document.root()}}, arguments)
                                       : call.name == "none" && !arguments.is_true()));
          checked += call.name == "f" ? 1 : 0;
        }
      }
    }
    BOOST_TEST(checked >= 5);
  }
}

BOOST_AUTO_TEST_CASE(a_strict_tool_leaves_the_model_free_until_it_calls) {
  auto chat = with_tools(tool_choice::automatic);
  chat.tools.replace(chat.tools.find("maxLength"), 3, "x-");  // The text is now of any length.
  auto walk = walk_of(chat, qwen_like());
  const auto values = [](const std::string& text, const std::string& either) {
    return "<parameter=text>\n" + text +
           "\n</parameter>\n<parameter=flag>\nTrue\n</parameter>\n"
           "<parameter=choice>\nNone\n</parameter>\n<parameter=either>\n" +
           either + "\n</parameter>\n";
  };
  BOOST_TEST(walk.admits("Hm.</think>\n\nAny <tool_call> text."));
  BOOST_TEST(walk.admits("Hm.</think>So.\n" +
                         qwen_call("f", values("a\n</tool_call>\n</function>", "\"3\"")) + "\n" +
                         qwen_call("none")));
  for (const auto& call : {qwen_call("g"), qwen_call("f"), qwen_call("f", values("a", "3")),
                           qwen_call("g").substr(12)}) {
    BOOST_TEST(!walk.admits("Hm.</think>" + call), call);
  }
  BOOST_TEST(!walk.admits("Hm."));
  BOOST_TEST(!walk.admits(qwen_call("g") + "</think>"));
}

BOOST_AUTO_TEST_CASE(one_free_call_ends_the_reply_but_a_quoted_marker_does_not) {
  auto walk = walk_of(with_tools(tool_choice::automatic, false, false), qwen_like());
  const auto call = qwen_call("any", "<parameter=x>\nIt ends in </tool_call>.\n</parameter>\n");
  BOOST_TEST(walk.admits("A </tool_call> is it.</think>" + call));
  BOOST_TEST(!walk.after(encode(call + "\n", qwen_like())));
}

BOOST_AUTO_TEST_CASE(with_the_choice_none_no_call_can_start) {
  for (const auto& [model, opening] : {std::pair{&demo(), "Hi<|tool_calls_section_begin|>"},
                                       {&qwen_like(), "<tool_call>"},
                                       {&hermes_like(), "<tool_call>"}}) {
    auto walk = walk_of(with_tools(tool_choice::none), *model);
    BOOST_TEST(walk.admits("Any {text}."));
    BOOST_TEST(!walk.after(encode(opening, *model)), opening);
  }
}

BOOST_AUTO_TEST_CASE(with_a_schema_and_tools_a_reply_is_either) {
  auto walk = walk_of(with_tools(tool_choice::automatic, true, false), qwen_like(),
                      answer_of(grammar_kind::json_schema, R"({"const": 7})"));
  BOOST_TEST(walk.admits("Hm.</think>\n\n7"));
  BOOST_TEST(walk.admits("</think>" + qwen_call("none")));
  BOOST_TEST(!walk.admits("</think>Seven."));
}

BOOST_AUTO_TEST_CASE(thinking_is_free_within_its_budget) {
  for (const auto* model : {&qwen_like(), &hermes_like()}) {
    auto walk = walk_of({.messages = {{"user", "Well?"}}, .thinking_budget = 3}, *model);
    const std::string opening = model == &qwen_like() ? "" : "<think>";
    BOOST_TEST(walk.admits(opening + "1 2</think>Any text at all."));
    BOOST_TEST(!walk.after(encode(opening + "1 2 3 4", *model)));
  }
  auto optional = walk_of({.messages = {{"user", "Well?"}}}, hermes_like(),
                          answer_of(grammar_kind::regex, "7"));
  BOOST_TEST(
      (optional.admits("7") && optional.admits("<think>8</think>\n\n7") && !optional.admits("8")));
}

BOOST_AUTO_TEST_CASE(nothing_stops_a_reply_that_is_not_whole) {
  grammar_walk walk(answer_of(grammar_kind::regex, "77?"));
  const auto seven = byte_tokens("7");
  const auto other = byte_tokens("x").front();
  const auto start = walk.after({}, {.stop_tokens = {seven[0], other}}).value();
  BOOST_TEST((!start.may_stop && allows(start, seven[0]) && !allows(start, other) &&
              !allows(start, im_end)));
  const auto whole = walk.after(seven, {.stop_tokens = {other}}).value();
  BOOST_TEST((whole.may_stop && allows(whole, other) && allows(whole, im_end)));
  for (const auto& longer : {guided_request{.min_tokens = 9}, guided_request{.ignore_eos = true}}) {
    BOOST_TEST(!allows(walk.after(seven, longer).value(), im_end));
    BOOST_TEST(allows(walk.after(byte_tokens("77"), longer).value(), im_end));
  }
}

BOOST_AUTO_TEST_CASE(a_strict_tool_is_refused_where_a_loose_one_can_still_be_called) {
  for (const auto* schema :
       {R"({"properties": {"a": {"not": {}}, "b": {"if": {}}}})", R"({"type": "string"})"}) {
    const auto chat = [&](const char* strict) {
      return chat_prompt{.messages = {{"user"}},
                         .tools = R"([{"function": {"name": "f", "parameters": )" +
                                  std::string(schema) + strict + "}}]",
                         .choice = tool_choice::required};
    };
    const auto refused = failure_of([&] { walk_of(chat(R"(, "strict": true)"), qwen_like()); });
    BOOST_TEST((refused.field == "tools" && mentions(refused, "strict tool 'f'")));
    BOOST_TEST(walk_of(chat(""), qwen_like()).admits("</think>" + qwen_call("f")));
  }
}

BOOST_AUTO_TEST_CASE(masks_along_drafts_are_those_of_single_steps) {
  std::mt19937 random(3);
  const auto grammar = answer_of(grammar_kind::json_schema, std::string(parameters));
  grammar_walk plain(grammar);
  grammar_walk drafting(grammar);
  std::size_t compared = 0;
  for (std::int32_t round = 0; round < 8; ++round) {
    const tokens reply = plain.random_reply(random, byte_tokens("\",]}")).value_or(tokens{});
    std::vector<next_mask> expected = plain.guide().advance({.started = {{}}});
    for (const token_id token : reply) {
      expected.push_back(plain.guide().advance({.steps = {{.tokens = {token}}}}).at(0));
    }
    drafting.guide().advance({.started = {{.wants_forced_tokens = true}}});
    for (auto next = reply.begin(); reply.end() - next > 6;) {
      const auto taken = std::exchange(next, next + 1 + static_cast<std::ptrdiff_t>(random() % 3));
      tokens drafts(next, next + 3);
      drafts.push_back(byte_tokens("x")[0]);  // Often allowed, and seldom right.
      const auto mask = drafting.guide().advance({.steps = {{{}, {taken, next}, drafts}}}).at(0);
      const auto from = expected.begin() + (next - reply.begin());
      BOOST_TEST_REQUIRE((mask.allowed == from->allowed && mask.after_drafts.size() >= 3));
      for (std::int32_t at = 0; at < 3; ++at, ++compared) {
        BOOST_TEST_REQUIRE((mask.after_drafts[at].allowed == from[at + 1].allowed));
      }
    }
  }
  BOOST_TEST(compared > 100U);
}

BOOST_AUTO_TEST_CASE(forced_text_is_offered_and_drafts_end_where_the_grammar_forbids_one) {
  grammar_walk walk(answer_of(grammar_kind::regex, "[ab]one two three four[0-9]"));
  const guided_request rules{.wants_forced_tokens = true};
  BOOST_TEST(walk.after({}, rules).value().forced.empty());
  auto forced = encode("one two three four");
  forced.pop_back();
  BOOST_TEST(walk.after(byte_tokens("a"), rules).value().forced == forced);
  BOOST_TEST(walk.after(byte_tokens("a")).value().forced.empty());
  const auto mask = walk.guide().advance({.steps = {{{}, byte_tokens("o"), byte_tokens("nx ")}}});
  BOOST_TEST(mask.at(0).after_drafts.size() == 1U);
}

BOOST_AUTO_TEST_CASE(a_grammar_may_force_text_for_ever) {
  grammar_walk walk(answer_of(grammar_kind::ebnf, R"(root ::= "ab" root)"));
  const auto forced = walk.after({}, {.wants_forced_tokens = true}).value().forced;
  BOOST_TEST((!forced.empty() && forced.size() < 128));
}

BOOST_AUTO_TEST_CASE(a_costly_or_crashing_grammar_ends_only_its_own_process) {
  const std::shared_ptr<const model_tokenizer> model(std::shared_ptr<void>(), &demo());
  const auto run = [](const auto& server, grammar_kind kind, const std::string& text) {
    return grammar_process(server).run(
        {std::make_shared<reply_grammar>(answer_of(kind, text)), {{}}});
  };
  const auto hasty = make_grammar_server(model, {.time = std::chrono::milliseconds(250)});
  const auto endless = run(hasty, grammar_kind::regex, "(a?){15000}");
  BOOST_TEST((endless.error.value().field == "grammar" && mentions(*endless.error, "too costly")));
  const auto deep = run(hasty, grammar_kind::ebnf, "root ::= " + repeat("(", 1000000));
  BOOST_TEST((deep.error.value().code == errc::invalid_request));
  BOOST_TEST(allows(run(hasty, grammar_kind::regex, "7").masks.at(0), byte_tokens("7")[0]));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
